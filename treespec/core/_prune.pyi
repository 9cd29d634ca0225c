from typing import Any

from treespec.core._results import Pruned
from treespec.core._tree import Tree

def prune(
    tree: Tree, logprobs: Any, *, nodes: int, budget: Any = None, out: Pruned | None = None
) -> Pruned: ...
