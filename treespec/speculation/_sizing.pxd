cimport cython
from libc.stdint cimport int64_t

from treespec.core._heap cimport Heap
from treespec.drafters._candidates cimport Candidates
from treespec.planning._curve cimport CostCurve


cdef struct Size:
    int64_t width, rows
    double tokens, time  # that the step is expected to give a request, and to take
    double doubt         # the chance that a request's best first guess is wrong


@cython.final
cdef class Sizing:
    cdef readonly CostCurve curve
    cdef readonly bint is_timed
    cdef readonly int64_t nodes  # or -1
    cdef readonly int64_t max_width
    cdef public bint lockstep
    cdef bint packs, captured, closed, only_listed
    cdef const int64_t[::1] widths
    cdef int64_t batch
    cdef int64_t[::1] budgets  # each request's nodes

    # For one step:
    cdef int64_t live, room
    cdef int64_t[::1] running  # the `live` slots
    cdef double[::1] weights   # how much each request's progress counts; they sum to 1
    # For one choice. Its units are rows if the requests share them, and otherwise the width.
    cdef bint shares
    cdef int64_t units
    cdef double tokens
    cdef double trial_loss  # the time that the choice is expected to lose, or -1 if it is the best
    cdef int64_t[::1] queue_memory
    cdef Heap queue               # with shared rows: the slots, by their next node's worth
    cdef double[:, ::1] at_depth  # in lockstep: each request's chance of reaching each depth

    cdef void start_step(self, const int64_t* remaining, int64_t room) noexcept
    cdef double plain_time(self) noexcept
    cdef int64_t nodes_to_draft(self) noexcept
    cdef Size choose(self, Candidates candidates, double drafting) except *
    cdef Size fill(self, Candidates candidates, bint has_drafts) except *
    cdef bint record(self, Size size, double seconds) except -1
    cdef void start_choice(self, Candidates candidates) noexcept
    cdef void enqueue(self, Candidates candidates, int64_t slot) noexcept
    cdef double grow_shared(self, Candidates candidates, int64_t rows) except -1
    cdef double grow_equal(self, Candidates candidates, int64_t width) except -1
    cdef double tokens_in_lockstep(self) noexcept
    cdef int64_t next_option(self, int64_t units) noexcept
    cdef int64_t rows_for(self, int64_t units) noexcept
    cdef int64_t allowed_width(self, int64_t width) noexcept
    cdef void fit(self, Size* size, bint is_fixed) noexcept
