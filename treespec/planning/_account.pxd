cimport cython
from libc.stdint cimport int64_t

from treespec.planning._calibration cimport Calibration


# How a guess stands to those of the sources that came before. Each has its own calibration.
cdef enum:
    ALONE, AGREED, CONTRADICTED, RELATIONS


cdef enum:
    BATCH_CLASSES = 17  # one for each power of two of running requests


# Times are in plain steps, and tokens are a request's mean.
cdef struct Balance:
    double gains, doubts  # decaying totals over the source's drafts
    double cost           # the usual time of a draft
    double pass_cost      # for a draft of several passes: the time of one, or 0 if unknown
    double tokens, time   # decaying totals over the steps that it drafted for
    double saved          # the time that it may spend on a trial; below 0 after losses
    int64_t drafts


# A step as it would be without the source.
cdef struct Baseline:
    int64_t requests
    double rate   # its tokens for each unit of time
    double doubt  # the chance that its best first guess is wrong


@cython.final
cdef class Account:
    cdef Calibration calibrations[RELATIONS]
    cdef Balance balances[BATCH_CLASSES]
    cdef double last_cost

    cdef Balance* balance(self, int64_t requests) noexcept
    cdef bint is_due(self, Baseline baseline) noexcept
    cdef double price(self, Baseline baseline) noexcept
    cdef void pass_time(self, int64_t requests, double time) noexcept
    cdef void book(
        self, Baseline baseline, double tokens, double time, double cost, double usual) noexcept


cdef inline double rate_with(const Balance* balance, Baseline baseline) noexcept:
    """The tokens that a unit of time is worth, in a loop that has the source."""
    return max(baseline.rate, balance.tokens / balance.time if balance.time else 0)
