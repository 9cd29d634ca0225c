"""The time of a verify pass by its rows: given as a table, or learned from a running loop."""

cimport cython
from libc.math cimport INFINITY, exp, log, log1p, log2, sqrt
from libc.stdint cimport int64_t

import numpy as np

# The rows at which times are estimated. Matrix kernels process rows in tiles that are multiples
# of two or three, and other row counts cost extra.
KNOTS = np.array([1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 36, 48, 64, 128, 256, 1024, 4096, 65536])
# The next four are standard deviations of a log time.
cdef double NOISE = 0.08  # the error of one measurement
cdef double DRIFT = 0.02  # the change that all widths share, from one pass to the next
cdef double WIDTH_DRIFT = 0.004  # each width's own, so that one found slow is tried again
cdef double DOUBLING = 0.2  # the prior uncertainty in the cost of doubling the rows

cdef double OPTIMISM = 0.5  # how many standard deviations are taken off an uncertain estimate
cdef double SLOW_PASS_NOISE = 0.5  # extra noise per unit of log time by which a pass was too slow
cdef double SURPRISE = 4  # in standard deviations
cdef int STALL_PASSES = 3  # This many surprisingly slow passes in a row are no mere stall.


cdef class CostCurve:
    """Times at rising numbers of rows, and straight lines between them."""

    def __init__(self, rows, times):
        self.knots, self.times = np.array(rows, np.int64), np.array(times, np.float64)
        if not 0 < len(self.knots) == len(self.times):
            raise ValueError("a cost curve needs one time for each number of rows")

    cdef double time(self, int64_t rows) noexcept:
        cdef int64_t above = 0, last = self.knots.shape[0] - 1
        while above < last and self.knots[above] < rows:
            above += 1
        if above == 0 or rows >= self.knots[above]:
            return self.times[above]
        return self.times[above] - (self.times[above] - self.times[above - 1]) * (
            self.knots[above] - rows) / (self.knots[above] - self.knots[above - 1])


@cython.final
cdef class MeasuredCurve(CostCurve):
    """Estimates the seconds of a pass with a Kalman filter over the log times at `KNOTS`.

    Real curves have sudden jumps, and the whole curve drifts with the context length and the
    machine's load. The filter tracks that drift separately from the curve's shape, so that passes
    measured at different moments can be compared. Uncertain times are set low, so they get tried.
    """

    def __init__(self, *, bint skips_first=False):
        """Pass `skips_first` if the first pass of a size may compile kernels."""
        CostCurve.__init__(self, KNOTS, KNOTS)
        self.skips_first, self.met, self.until_trial = skips_first, set(), 64
        self.needs_baseline = True
        cdef int i, j
        for i in range(KNOT_COUNT):
            self.log_times[i] = log1p(0.03 * (self.knots[i] - 1))
            for j in range(KNOT_COUNT):
                # A single row runs through another kernel, so all other sizes may be offset.
                self.covariance[i][j] = (
                    DOUBLING**2 * log2(self.knots[min(i, j)]) + 0.25**2 * (min(i, j) > 0)
                    + 0.05**2 * (i == j))
        self.expect_change(10)  # The scale of the times is unknown at first.
        self.set_times()

    cpdef expect_change(self, double deviation):
        """Allows for all times having changed by one factor, whose log has this deviation."""
        cdef int i, j
        for i in range(KNOT_COUNT):
            for j in range(KNOT_COUNT):
                self.covariance[i][j] += deviation * deviation

    cpdef bint record(self, int64_t width, int64_t rows, double seconds) except -1:
        """Learns from a pass, and returns whether its time could be used."""
        cdef double crossed[KNOT_COUNT]
        cdef int i, j, above = 1
        if self.skips_first and (size := width << 40 | rows) not in self.met:
            self.met.add(size)
            return False
        while above < KNOT_COUNT - 1 and self.knots[above] <= rows:
            above += 1
        cdef double below = self.knots[above - 1]
        cdef double part = log(rows / below) / log(self.knots[above] / below)
        cdef double residual = log(max(seconds, 1e-9)) - between(self.log_times, above, part)
        cdef double share, extra_noise = 0, variance = self.cross(above, part, crossed)
        cdef double bound = SURPRISE**2 * max(variance, self.scatter)
        cdef bint is_surprise = residual * residual > bound
        if self.passes:
            self.scatter += (min(residual * residual, bound) - self.scatter) / 32
        self.slow_passes = (self.slow_passes + 1) * (is_surprise and residual > 0)
        self.needs_baseline = is_surprise and (residual < 0 or self.slow_passes == STALL_PASSES)
        if self.needs_baseline:
            # Either all passes have changed or the cost of a row has, and a plain pass will tell.
            self.slow_passes, share = 0, residual / max(1, log2(rows))
            self.expect_change(residual)
            for i in range(KNOT_COUNT):
                for j in range(KNOT_COUNT):
                    self.covariance[i][j] += share**2 * log2(self.knots[i]) * log2(self.knots[j])
            variance = self.cross(above, part, crossed)
        else:
            # Trust a slow pass less: the machine may have been busy, or a backend may have been
            # preparing for a new width.
            extra_noise = SLOW_PASS_NOISE * max(0, residual - 2 * NOISE)
        variance += extra_noise**2
        for i in range(KNOT_COUNT):
            share = crossed[i] / variance
            self.log_times[i] += share * residual
            for j in range(KNOT_COUNT):
                self.covariance[i][j] -= share * crossed[j]
            self.covariance[i][i] += WIDTH_DRIFT**2
        self.expect_change(DRIFT)
        self.passes += 1
        self.set_times()
        return True

    cdef double cross(self, int above, double part, double* crossed) noexcept:
        """Sets each knot's covariance with a measurement, and returns the latter's variance."""
        cdef int i
        for i in range(KNOT_COUNT):
            crossed[i] = between(self.covariance[i], above, part)
        return between(crossed, above, part) + NOISE**2

    cdef void set_times(self) noexcept:
        cdef double least = INFINITY
        cdef int i
        for i in range(KNOT_COUNT):
            least = min(least, self.covariance[i][i])
        for i in range(KNOT_COUNT):
            self.times[i] = exp(self.log_times[i] - OPTIMISM * sqrt(self.covariance[i][i] - least))

    def estimates(self, rows):
        """The likeliest seconds for each of `rows`."""
        return np.exp(np.interp(np.log(rows), np.log(KNOTS), self.log_times))


cdef inline double between(const double* values, int above, double part) noexcept:
    return (1 - part) * values[above - 1] + part * values[above]
