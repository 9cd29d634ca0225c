"""Tree operations that torch can see, and so compile. It needs torch."""

from treespec.ops._attention import tree_attention
from treespec.ops._tree import Tree

__all__ = ["Tree", "tree_attention"]
