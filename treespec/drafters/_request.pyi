from typing import Any, final

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.drafters._predictor import Predictor
from treespec.drafters._protocol import Draft

TOP_LOGITS: int

@final
class Request:
    def __new__(
        cls, predictor: Predictor, number: int, shape: list[tuple[int, int]] | None, prompt: Any
    ) -> Request: ...
    def propose(self, nodes: int) -> Draft: ...
    def update(self, tree: Tree, accepted: Accepted, logits: Any = None) -> None: ...
    def _update_from_top(
        self, tree: Tree, accepted: Accepted, top_logits: Any, top_tokens: Any
    ) -> None: ...

def propose_all(
    requests: list[Request | None], nodes: int, tokens: Any, parents: Any, logprobs: Any
) -> None: ...
def update_all(
    requests: list[Request | None],
    trees: Tree,
    paths: Accepted,
    counts: Any,
    starts: Any,
    logits: Any,
    top_tokens: Any = None,
) -> None: ...
def extend_all(requests: list[Request | None], tokens: list[list[int]]) -> None: ...
