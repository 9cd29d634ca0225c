from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

KNOTS: NDArray[np.int64]

@disjoint_base
class CostCurve:
    def __init__(self, rows: ArrayLike, times: ArrayLike) -> None: ...

@final
class MeasuredCurve(CostCurve):
    @property
    def passes(self) -> int: ...
    def __init__(self, *, skips_first: bool = False) -> None: ...
    def expect_change(self, deviation: float) -> None: ...
    def record(self, width: int, rows: int, seconds: float) -> bool: ...
    def estimates(self, rows: ArrayLike) -> NDArray[np.float64]: ...
