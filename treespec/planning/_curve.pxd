cimport cython
from libc.stdint cimport int64_t


cdef enum:
    KNOT_COUNT = 20


cdef class CostCurve:
    cdef const int64_t[::1] knots  # numbers of rows, in rising order
    cdef double[::1] times         # a pass's time at each

    cdef double time(self, int64_t rows) noexcept


@cython.final
cdef class MeasuredCurve(CostCurve):
    cdef readonly int64_t passes
    cdef double until_trial  # in plain steps: when a wider tree is next tried, to see its cost
    cdef bint needs_baseline  # whether the next pass should be a plain one
    cdef bint skips_first
    cdef double scatter  # the recent mean square of the estimates' errors
    cdef int slow_passes
    cdef set met
    cdef double log_times[KNOT_COUNT]
    cdef double covariance[KNOT_COUNT][KNOT_COUNT]

    cpdef expect_change(self, double deviation)
    cpdef bint record(self, int64_t width, int64_t rows, double seconds) except -1
    cdef double cross(self, int above, double part, double* crossed) noexcept
    cdef void set_times(self) noexcept
