cimport cython
from libc.stdint cimport int64_t

from treespec.core._heap cimport item_in
from treespec.core._tree cimport Tree
from treespec.drafters._source cimport Growth, Node


@cython.final
cdef class Candidates:
    cdef Growth* growths
    cdef int64_t batch
    cdef list sources
    cdef public int64_t vocabulary
    cdef public bint chains, calibrates

    cdef int set_end_tokens(self, int64_t slot, tokens) except -1
    cdef bint is_end_token(self, int64_t slot, int64_t token) noexcept
    cdef int begin(self, int64_t slot, int64_t root, int64_t max_depth) except -1
    cdef Node* take(self, int64_t slot) except NULL
    cdef int expand(self, int64_t slot, int index) except -1
    cdef void arrange(self, int64_t slot, int64_t size) noexcept
    cdef void write(self, int64_t slot, int64_t size, Tree tree) noexcept
    cdef void calibrate(self, int64_t slot, const int64_t* emitted, int64_t count) noexcept


cdef inline float next_chance(const Growth* growth) noexcept:
    """The chance of the node that `take` would add, or 0 if there is none."""
    return growth.nodes[item_in(growth.frontier.entries[0])].chance if growth.frontier.size else 0
