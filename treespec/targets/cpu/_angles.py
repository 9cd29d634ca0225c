"""The rotary embedding's cosines and sines for the next few steps of each slot."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from treespec.decode._protocols import Integers
from treespec.targets.cpu._building import Pass

AHEAD = 64  # the tokens that a text can gain before the angles are computed again


class Angles:
    """The model's own code takes a dozen operations for them, whether for one row or for many.

    The frequencies must not depend on the length of the text.
    """

    def __init__(self, whole: Pass, roots: Integers, width: int) -> None:
        """`roots` has the position of each slot's root, in trees of `width`."""
        self._first, self._span = roots, width + AHEAD
        positions = (roots[:, None] + np.arange(self._span)).clip(0).reshape(1, -1)
        found = whole.angles(torch.from_numpy(positions))
        self._tables = {name: each[0].numpy() for name, each in found.items()}
        self._shifts = self._span * np.arange(len(roots)) - roots

    def covers(self, roots: Integers, width: int) -> bool:
        gains = (roots - self._first).tolist()
        return bool(min(gains) >= 0 and max(gains) + width <= self._span)

    def of(self, roots: Integers, depths: Integers, rows: Any) -> dict[Hashable, Any]:
        """As `Pass.angles`, for the rows that the index `rows` picks from ``[B, N]`` `depths`."""
        places = ((roots + self._shifts)[:, None] + depths)[rows]
        return {name: table.take(places, 0) for name, table in self._tables.items()}
