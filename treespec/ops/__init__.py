"""The core's per-step functions as torch operators, for `torch.compile`. They need torch."""

from treespec.ops._accepting import (
    accept,
    accept_greedy,
    accept_rejection,
    accept_sampled,
    truncate,
)
from treespec.ops._attention import tree_attention
from treespec.ops._building import best_first, pack_beams, prefix_tree, prune, unpack
from treespec.ops._committing import compact_kv, compact_paged_kv, gather_path
from treespec.ops._linear import linear
from treespec.ops._tree import Accepted, Tree
from treespec.ops._verifying import attention_mask, bit_mask, paged_slots, position_ids

__all__ = [
    "Accepted",
    "Tree",
    "accept",
    "accept_greedy",
    "accept_rejection",
    "accept_sampled",
    "attention_mask",
    "best_first",
    "bit_mask",
    "compact_kv",
    "compact_paged_kv",
    "gather_path",
    "linear",
    "pack_beams",
    "paged_slots",
    "position_ids",
    "prefix_tree",
    "prune",
    "tree_attention",
    "truncate",
    "unpack",
]
