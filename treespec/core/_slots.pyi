from typing import Any

from treespec.core._tree import Tree

def paged_slots(
    tree: Tree, past: Any, block_table: Any, *, page_size: int, out: Any = None
) -> Any: ...
