cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from treespec.drafters._source cimport Source


@cython.final
cdef class Prediction:
    cdef const uint32_t[::1] tokens
    cdef int32_t[::1] matched  # for each index: how many tokens before it equal the answer's last
    cdef int64_t last_sure
    cdef int64_t at  # the index of the token that is predicted next

    cdef void follow(self, const int64_t* tokens, int64_t count) noexcept


cdef class KnownText(Source):
    cdef list texts  # by slot; None where there is none

    cdef int start(self, int64_t slot, text) except -1


@cython.final
cdef class Predictions(KnownText):
    pass


@cython.final
cdef class Grammars(KnownText):
    pass


@cython.final
cdef class Padding(KnownText):
    pass
