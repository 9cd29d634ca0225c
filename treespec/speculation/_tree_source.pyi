import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from treespec.drafters._source import Source
from treespec.planning._account import Account

@disjoint_base
class TreeSource(Source):
    def __init__(self, batch: int, account: Account | None, name: str = "drafter") -> None: ...
    def serve(self, requests: int) -> None: ...
    def propose(
        self, nodes: int, price: float
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]] | None: ...
