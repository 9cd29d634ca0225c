from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from treespec.core._tree import Tree

@final
class Calibration:
    def rate(
        self,
        tree: Tree,
        stated: NDArray[np.float32],
        sources: NDArray[np.uint8],
        max_depths: NDArray[np.int64],
        vocabulary: int,
        end_tokens: list[Any],
    ) -> tuple[NDArray[np.float32], NDArray[np.float64]]: ...
    def record(
        self,
        tree: Tree,
        stated: NDArray[np.float32],
        sources: NDArray[np.uint8],
        emitted: list[list[int]],
    ) -> None: ...
