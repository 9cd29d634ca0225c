from libc.stdint cimport int64_t, uint16_t

from treespec.drafters._source cimport Source


cdef class TreeSource(Source):
    cdef int64_t batch
    cdef bint has_trees
    cdef const int64_t[:, :] tokens
    cdef const float[:, :] logprobs
    cdef uint16_t[:, :, ::1] links  # [slot, row]: its first child and its next sibling, or 0
