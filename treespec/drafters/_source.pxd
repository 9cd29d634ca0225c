# The one interface through which drafters, predictions and grammars give their guesses.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t
from libc.string cimport memset

from treespec.core._accepted cimport Accepted
from treespec.core._arrays cimport View
from treespec.core._heap cimport Heap
from treespec.core._jobs cimport ts_array
from treespec.core._tree cimport Tree
from treespec.planning._account cimport AGREED, ALONE, CONTRADICTED, Account
from treespec.planning._calibration cimport Calibration


cdef enum:
    MAX_SOURCES = 8


# A guess at a token. Its children are consecutive nodes, and exist only once it has been taken.
cdef struct Node:
    uint32_t token
    int32_t parent, depth, children, child_count
    int32_t row    # in the tree that was last written
    float stated   # its chance if its parent is accepted, as the sources state it
    float chance   # the calibrated chance of its whole path
    bint is_copied  # whether the lookup found it after a match of several tokens
    Calibration* calibration  # or NULL
    # For each source, where the guess is in that source's own tree or text. It is 0 for none.
    uint16_t places[MAX_SOURCES]


# One request's guesses in one step. Node 0 is the root.
cdef struct Growth:
    Node* nodes
    int32_t* taken  # the nodes that have joined the tree, likeliest first
    Heap frontier   # the nodes that may join it next
    int32_t count, capacity, size
    int64_t max_depth
    uint32_t* end_tokens
    int64_t end_count
    # While the sources add the children of the node `parent`, those from `first` on:
    int32_t parent, first
    int32_t earlier  # the end of those that earlier sources added
    float weight     # the drafters' weights so far


@cython.final
cdef class Step:
    cdef readonly Tree tree
    cdef readonly Accepted accepted
    cdef readonly object counts, starts, logits
    cdef const int64_t* count_of
    cdef const int64_t* start_of
    # On the host, indexed by [slot, start + row, column]: whole rows of logits, or each row's
    # greatest logits and their tokens. Those that are absent have no data.
    cdef ts_array scores, score_tokens
    cdef int64_t rows, columns

    cdef void show(self, const View* scores, const View* tokens) noexcept


cdef class Source:
    cdef readonly Account account
    cdef readonly object name
    cdef public bint is_steady
    cdef Calibration* calibrations
    cdef int index       # into `Node.places`
    cdef int64_t users   # the requests that it serves
    cdef bint is_active  # whether it guesses in this step
    cdef bint has_rows   # whether its places are rows, whose order the tree should keep
    cdef bint is_strict  # whether it has `rule_out`

    cdef int prepare(self, int64_t nodes, double price) except -1
    cdef int guess(self, int64_t slot, Growth* growth) except -1
    cdef int rule_out(self, int64_t slot, Growth* growth) except -1
    cpdef learn(self, Step step)
    cpdef remove(self, int64_t slot)
    cpdef double last_cost(self) except -1


cdef int enlarge(Growth* growth, int64_t count) except -1


cdef inline int reserve(Growth* growth, int64_t count) except -1:
    """Makes room for `count` more nodes, which may move the nodes."""
    return enlarge(growth, count) if growth.count + count > growth.capacity else 0


cdef inline void make_way(Source source, Growth* growth, float share) noexcept:
    """Takes `share` of their chance from the earlier sources' guesses, before `add_guess`."""
    cdef int32_t at
    growth.earlier = growth.count
    for at in range(growth.first, growth.count):
        growth.nodes[at].stated *= 1 - share
        if source.calibrations:
            growth.nodes[at].calibration = source.calibrations + <int>CONTRADICTED


cdef inline float weigh_in(Source source, Growth* growth, float weight) noexcept:
    """As `make_way`, for a drafter. Returns its share in the drafters' weighted mean."""
    growth.weight += weight
    cdef float share = weight / growth.weight if growth.weight > 0 else 1
    make_way(source, growth, share)
    return share


cdef inline Node* add_guess(Source source, Growth* growth, uint32_t token, float chance) noexcept:
    """Adds `chance` to the guess at `token`. There must be room for a new node."""
    cdef int32_t at = growth.first
    while at < growth.earlier and growth.nodes[at].token != token:
        at += 1
    cdef bint is_new = at == growth.earlier
    cdef Node* node = &growth.nodes[growth.count if is_new else at]
    if is_new:
        memset(node, 0, sizeof(Node))
        node.token = token
        growth.count += 1
    node.stated += chance
    if source.calibrations:
        node.calibration = source.calibrations + <int>(ALONE if is_new else AGREED)
    return node
