from collections.abc import Sequence
from typing import final

import numpy as np
from torch import Tensor

def packed_size(shape: Sequence[int]) -> int: ...
def sample(weights: list[Tensor]) -> int: ...

@final
class FourBits:
    def __new__(cls, weight: Tensor, memory: np.ndarray) -> FourBits: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
