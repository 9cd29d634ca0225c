cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from treespec.drafters._context cimport Context
from treespec.drafters._predictor cimport Predictor
from treespec.drafters._source cimport Source, Step


@cython.final
cdef class Lookup:
    cdef Predictor predictor
    cdef uint32_t number
    cdef Context context
    # A fixed shape, with a row for each of: rank, first child, next sibling. Otherwise None.
    cdef const int32_t[:, ::1] shape
    cdef list unread  # the end of the text, which is not yet indexed

    cdef int append(self, uint32_t token, bint generated) except -1
    cdef int catch_up(self, int64_t most) except -1
    cdef int learn(self, Step step, int64_t slot) except -1
    cdef int recycle_rows(self, Context root, Step step, int64_t slot) except -1
    cdef int learn_checked(self, tree, accepted, logits, top_tokens) except -1


@cython.final
cdef class Lookups(Source):
    cdef list lookups  # by slot; None where there is none
    cdef int64_t pace
    cdef bint is_resting  # If so, it does not learn from a step, and only notes its tokens.

    cdef int start(self, int64_t slot, Lookup lookup, list unread) except -1
