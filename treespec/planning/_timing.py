"""Verify costs: learned from the passes of a running loop, or fixed."""

import math

import numpy as np
from numpy.typing import NDArray

# Matrix kernels take rows in twos, threes and their multiples, and other counts cost extra.
KNOTS = np.array([1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 36, 48, 64, 128, 256, 1024, 4096, 65536])
# All are standard deviations of a log time.
NOISE = 0.08  # of one measurement
DRIFT = 0.02  # of all widths together, from one pass to the next
WOBBLE = 0.004  # of one width alone, so that a width once found slow is tried again
DOUBLING = 0.2  # of what twice the rows cost, before anything is known
OPTIMISM = 0.5
SLOW_PASS_DOUBT = 0.5  # extra noise, for each unit by which a pass was slower than expected


class CostCurve:
    """The time of a verify pass by its rows: a Kalman filter over log times at a few knots.

    Real curves have cliffs, and all of a curve drifts with the context and the machine's load.
    Tracking that drift apart from the shape lets passes at different times be compared.
    """

    def __init__(self) -> None:
        doublings = np.log2(KNOTS)
        self.passes = 0
        self._logs = np.log1p(0.03 * (KNOTS - 1))
        self._covariance = DOUBLING**2 * np.minimum.outer(doublings, doublings)
        self._covariance += 0.25**2 * np.outer(KNOTS > 1, KNOTS > 1)  # One row has its own kernel.
        self._covariance += 0.05**2 * np.eye(len(KNOTS))
        self._ageing = DRIFT**2 + WOBBLE**2 * np.eye(len(KNOTS))
        self.expect_change(10)

    def expect_change(self, deviation: float) -> None:
        """Says that every time may have changed by one unknown factor."""
        self._covariance += deviation**2

    def record(self, rows: int, seconds: float) -> None:
        above = min(int(KNOTS.searchsorted(rows, "right")), len(KNOTS) - 1)
        part = math.log(rows / KNOTS[above - 1]) / math.log(KNOTS[above] / KNOTS[above - 1])
        blend = np.zeros(len(KNOTS))
        blend[above - 1 : above + 1] = 1 - part, part
        self._covariance += self._ageing
        shared = self._covariance @ blend
        surprise = math.log(max(seconds, 1e-9)) - self._logs @ blend
        # The machine may have been busy, or a backend preparing a new width: slowness proves less.
        doubt = SLOW_PASS_DOUBT * max(0, surprise - 2 * NOISE)
        variance = shared @ blend + NOISE**2 + doubt**2
        self._logs += shared * (surprise / variance)
        self._covariance -= shared[:, None] * (shared / variance)
        self.passes += 1

    def times(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """On the low side where little is known, so that those widths get tried."""
        doubt = self._covariance.diagonal()
        logs = self._logs - OPTIMISM * np.sqrt(doubt - doubt.min())
        return np.asarray(np.interp(rows, KNOTS, np.exp(logs)))


class FixedCurve:
    """A roofline, in plain passes. Rows are nearly free up to `ridge`, then cost in proportion."""

    def __init__(self, ridge: int) -> None:
        self.ridge = ridge

    def times(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        drafted = (rows - 1) / self.ridge
        return np.asarray(np.hypot(1, drafted) + 0.1 * drafted)
