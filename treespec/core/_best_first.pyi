from typing import Any

from treespec.core._tree import Tree

def best_first(
    candidates: Any,
    logprobs: Any,
    root: Any,
    *,
    nodes: int,
    budget: Any = None,
    out: Tree | None = None,
) -> Tree: ...
