"""A source of guesses, and the step that it learns from."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport realloc

from treespec.core._accepted cimport EMITTED
from treespec.core._arrays cimport UNBATCHED, View, indexed, null_array
from treespec.core._heap cimport ITEM_BITS


@cython.final
cdef class Step:
    """What a verify pass gave. It is valid only during `Source.learn`.

    `tree` and `accepted` are on the host. `counts` says how many of each path's tokens were
    emitted. `logits` is ``[B, N, V]``, or ``[rows, V]`` with each slot's first row at `starts`, or
    None.
    """

    cdef void show(self, const View* scores, const View* tokens) noexcept:
        """Sets the scores, which are laid out like `logits`. Either argument may be NULL."""
        self.scores = self.score_tokens = null_array()
        if scores == NULL:
            return
        cdef int64_t batch = scores.shape[0] if scores.ndim == 3 else UNBATCHED
        self.rows, self.columns = scores.shape[scores.ndim - 2], scores.shape[scores.ndim - 1]
        self.scores = indexed(scores, batch)
        if tokens != NULL:
            self.score_tokens = indexed(tokens, batch)

    def emitted(self, int64_t slot):
        if not 0 <= slot < self.accepted.requests:
            raise IndexError(f"there is no slot {slot}")
        return [self.accepted.planes[EMITTED, slot, at] for at in range(self.count_of[slot])]


cdef class Source:
    """Guesses tokens for the requests in a batch's slots.

    A source without an `account` guesses in every step, and its chances are taken as stated.
    It sets `is_steady` to False after a draft whose time was not typical.
    """

    def __init__(self, Account account, name):
        self.account, self.name, self.is_steady = account, name, True
        self.calibrations = NULL if account is None else account.calibrations

    cdef int prepare(self, int64_t nodes, double price) except -1:
        """Does the work that a step's guesses share. See `TreeSource.propose`."""
        return 0

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        """Adds its guesses at the token after the node `growth.parent`."""
        return 0

    cdef int rule_out(self, int64_t slot, Growth* growth) except -1:
        """Sets `stated` below 0 in the children that must get no row, once all have guessed."""
        return 0

    cpdef learn(self, Step step):
        """Called after every step, even if the source did not guess."""

    cpdef remove(self, int64_t slot):
        """Called when the slot's request has ended."""

    cpdef double last_cost(self) except -1:
        """The time of its last draft, in the units of a cost curve that was given."""
        return 0


cdef int enlarge(Growth* growth, int64_t count) except -1:
    cdef int64_t capacity = min(2 * (growth.count + count), 1 << ITEM_BITS)
    if growth.count + count > capacity:
        raise MemoryError("a request has too many guesses")
    growth.nodes = <Node*>resized(growth.nodes, capacity * sizeof(Node))
    growth.taken = <int32_t*>resized(growth.taken, capacity * sizeof(int32_t))
    growth.frontier.entries = <int64_t*>resized(growth.frontier.entries, capacity * sizeof(int64_t))
    growth.capacity = capacity
    return 0


cdef void* resized(void* memory, size_t size) except NULL:
    if (memory := realloc(memory, size)) == NULL:
        raise MemoryError
    return memory
