from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from treespec.core._tree import Tree
from treespec.drafters._source import Source
from treespec.planning._account import Account

@disjoint_base
class Refiner(Source):
    is_forced: bool
    def __init__(self, batch: int, account: Account, name: str) -> None: ...
    def is_ready(self) -> bool: ...
    def run(self, tree: Tree, new: int) -> Any: ...
    def noise(self, slot: int, depth: int, size: int) -> NDArray[np.float32] | None: ...
