cimport cython
from libc.stdint cimport int64_t

from treespec.core._accepted cimport Accepted
from treespec.core._arrays cimport View
from treespec.core._jobs cimport ts_line, ts_sample_job
from treespec.core._tree cimport Tree
from treespec.core._walk cimport Stop
from treespec.speculation._buffers cimport Buffers


cdef struct Filters:
    float temperature, top_p, min_p
    int64_t top_k


@cython.final
cdef class Choosing:
    cdef object settings  # [SETTINGS, B]
    cdef int64_t[:, ::1] words
    cdef object sent_to, on_card
    cdef dict keywords

    cdef void set(
        self, int64_t slot, int64_t seed, double temperature, int64_t top_k, double top_p,
        double min_p) noexcept
    cdef Filters filters(self, int64_t slot) noexcept
    cdef void describe(self, ts_sample_job* job, int64_t vocabulary) noexcept
    cdef int64_t draw(self, int64_t slot, int64_t position, const ts_line* logits) noexcept
    cdef bint is_greedy(self, const int64_t* limits) noexcept
    cdef Stop on_host(
        self, Tree tree, const View* logits, const int64_t* starts, const int64_t* positions,
        const int64_t* limits, Accepted out) except *
    cdef int on_device(
        self, Buffers card, int64_t width, logits, bint is_greedy) except -1


cdef int find_shortlist(Buffers card, int64_t width, owner, const View* logits) except -1
cdef void view_shortlist(
    Buffers host, int64_t width, const View* logits, View* values, View* tokens) except *
