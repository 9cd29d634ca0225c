"""The cost model: the time of a step, and the speed-up that its tokens give."""

from collections.abc import Mapping
from numbers import Real
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.core._checks import checked_integer
from treespec.core._choices import MAX_PATHS


class Costs:
    """The time of a verify pass at some widths, and of drafting one depth."""

    def __init__(
        self, costs: Mapping[int, float], draft_cost: float = 0.0, name: str = "verify_costs"
    ) -> None:
        if not isinstance(costs, Mapping):
            raise TypeError(f"{name} must map widths to times, got {brief(costs)}")
        times = {
            checked_integer(width, f"each width in {name}", 1, 1 + MAX_PATHS): time
            for width, time in costs.items()
        }
        if 1 not in times:
            raise ValueError(f"{name} must have width 1, the time of plain decoding")
        self.widths = np.array(sorted(times))
        self.verify = np.array([_checked_time(times[w], f"{name}[{w}]") for w in sorted(times)])
        if not self.verify.all():
            raise ValueError(f"{name}[{self.widths[self.verify.argmin()]}] must be above 0")
        self.draft = _checked_time(draft_cost, "draft_cost")


def speedups(tokens: Any, times: Any, plain_time: float) -> NDArray[np.float64]:
    """Tokens per unit of time, relative to plain decoding's one token per `plain_time`."""
    return np.asarray(tokens * plain_time / times)


def _checked_time(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {brief(value)}")
    if not 0 <= value < 1e300:  # type: ignore[operator]
        raise ValueError(f"{name} must be a finite time of 0 or more, got {brief(value)}")
    return float(value)
