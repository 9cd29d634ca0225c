cimport cython
from libc.stdint cimport int64_t

from treespec.core._accepted cimport Accepted
from treespec.core._tree cimport Tree


@cython.final
cdef class Views:
    cdef Tree tree
    cdef Accepted accepted
    cdef object inputs, outputs  # all that is sent to a card, and all that comes back
    cdef int64_t* shortlist


@cython.final
cdef class Buffers:
    cdef object place, inputs, outputs, past, remaining
    cdef int64_t batch
    cdef int64_t* words  # of `inputs`
    cdef dict views

    cdef Views at(self, int64_t width)
