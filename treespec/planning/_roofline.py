"""The cost of a forward pass with no clock: from the bytes that it reads, and its arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

HALF = 2  # bytes in a half-precision weight
OVERLAP = 0.1  # the share of the arithmetic that never overlaps with reading


class Machine(NamedTuple):
    """What a pass's cost depends on in a kind of device."""

    # The rows at which the arithmetic takes as long as reading half-precision weights.
    ridge: float
    # A pass with more rows than this first unpacks its quantised weights to half precision.
    packed_rows: float
    # The bytes that could be read in the time that it takes to start one layer's kernels.
    layer_bytes: float = 0


class Weights(NamedTuple):
    """Some of a model's weights."""

    size: int  # how many there are
    nbytes: int
    share: float = 1  # of them that one row uses. It is below 1 for a mixture's experts.


class Roofline:
    def __init__(self, parts: Sequence[Weights], layers: int, machine: Machine) -> None:
        self._sizes, self._nbytes, self._shares = np.array(parts, float).reshape(-1, 3).T
        self._layers, self._machine = layers, machine

    def cost(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Returns the bytes that could be read in the time of a pass over `rows`."""
        machine, rows, halves = self._machine, np.asarray(rows)[..., None], HALF * self._sizes
        # Each row picks its experts, and one that several rows pick is read once.
        used = 1 - (1 - self._shares) ** rows
        is_unpacked = (self._nbytes < halves) & (rows > machine.packed_rows)
        reading = used * (self._nbytes + is_unpacked * 2 * halves)  # written, and read again
        arithmetic = halves * (self._shares * rows - used) / machine.ridge
        by_part = np.hypot(reading, arithmetic) + OVERLAP * arithmetic
        return np.asarray(by_part.sum(-1) + self._layers * machine.layer_bytes)

    def times(self, rows: ArrayLike) -> NDArray[np.float64]:
        """Returns the time of a pass over `rows`, in passes over one row."""
        return self.cost(rows) / self.cost(1)
