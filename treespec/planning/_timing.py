"""Verify costs, learned from the passes of a running loop."""

import math

import numpy as np
from numpy.typing import NDArray

# The widths at which times are estimated. Matrix kernels process rows in tiles that are multiples
# of two or three, and other row counts cost extra.
KNOTS = np.array([1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 36, 48, 64, 128, 256, 1024, 4096, 65536])
# The next four are standard deviations of a log time.
NOISE = 0.08  # the error of one measurement
DRIFT = 0.02  # the change that all widths share, from one pass to the next
WIDTH_DRIFT = 0.004  # each width's own change, so that a width once found slow is tried again
DOUBLING = 0.2  # the prior uncertainty in the cost of doubling the rows

OPTIMISM = 0.5  # how many standard deviations `times` subtracts from an uncertain estimate
SLOW_PASS_NOISE = 0.5  # extra noise per unit of log time by which a pass was too slow


class CostCurve:
    """Estimates a verify pass's time by row count, with a Kalman filter over log times at KNOTS.

    Real curves have sudden jumps, and the whole curve drifts with the context length and the
    machine's load. The filter tracks that drift separately from the curve's shape, so that passes
    measured at different moments can be compared.
    """

    def __init__(self) -> None:
        doublings = np.log2(KNOTS)
        self.passes = 0
        self._log_times = np.log1p(0.03 * (KNOTS - 1))
        self._covariance = DOUBLING**2 * np.minimum.outer(doublings, doublings)
        # A single row runs through a different kernel, so all other widths may be offset from it.
        self._covariance += 0.25**2 * np.outer(KNOTS > 1, KNOTS > 1)
        self._covariance += 0.05**2 * np.eye(len(KNOTS))
        self._process_noise = DRIFT**2 + WIDTH_DRIFT**2 * np.eye(len(KNOTS))
        self.expect_change(10)  # The scale of the times is unknown at first.

    def expect_change(self, deviation: float) -> None:
        """Allows for all times having changed by one factor, whose log has this deviation."""
        self._covariance += deviation**2

    def record(self, rows: int, seconds: float) -> None:
        above = min(int(KNOTS.searchsorted(rows, "right")), len(KNOTS) - 1)
        part = math.log(rows / KNOTS[above - 1]) / math.log(KNOTS[above] / KNOTS[above - 1])
        blend = np.zeros(len(KNOTS))
        blend[above - 1 : above + 1] = 1 - part, part
        self._covariance += self._process_noise
        cross_covariance = self._covariance @ blend
        residual = math.log(max(seconds, 1e-9)) - self._log_times @ blend
        # Trust an unexpectedly slow pass less: the machine may have been busy, or a backend may
        # have been preparing for a new width.
        extra_noise = SLOW_PASS_NOISE * max(0, residual - 2 * NOISE)
        variance = cross_covariance @ blend + NOISE**2 + extra_noise**2
        self._log_times += cross_covariance * (residual / variance)
        self._covariance -= cross_covariance[:, None] * (cross_covariance / variance)
        self.passes += 1

    def times(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """The estimated seconds for `rows`. Uncertain widths are biased low, so they get tried."""
        variances = self._covariance.diagonal()
        logs = self._log_times - OPTIMISM * np.sqrt(variances - variances.min())
        return np.asarray(np.interp(rows, KNOTS, np.exp(logs)))
