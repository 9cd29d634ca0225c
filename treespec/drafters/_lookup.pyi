from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from treespec.core._accepted import Accepted
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.drafters._predictor import Predictor
from treespec.drafters._protocol import Draft
from treespec.drafters._source import Source
from treespec.planning._account import Account

TOP_LOGITS: int

@final
class Lookup:
    def __new__(
        cls, predictor: Predictor, number: int, shape: NDArray[np.int32] | None, prompt: Any
    ) -> Lookup: ...
    def propose(self, nodes: int) -> Draft: ...
    def update(self, tree: Tree, accepted: Accepted, logits: Any = None) -> None: ...
    def _update_from_top(
        self, tree: Tree, accepted: Accepted, top_logits: Any, top_tokens: Any
    ) -> None: ...

@final
class Lookups(Source):
    def __init__(self, batch: int, account: Account | None, pace: int) -> None: ...

def linked_shape(topology: Topology) -> NDArray[np.int32]: ...
