"""Tree speculative decoding: the steps between a drafter and a target model.

One step builds a tree from candidates, gives the target model its tokens, positions and mask,
accepts a path from the logits, and compacts the KV cache.
"""

try:
    from treespec.core._tree import Tree
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("treespec."):
        raise
    raise ImportError(
        f"treespec's compiled modules are missing from {__path__[0]}. A source checkout hides an "
        "installed treespec: build it with `pip install -e .`, or run from another directory."
    ) from error

from treespec import drafters, formats
from treespec._include import get_include
from treespec.core._accept import accept, accept_greedy
from treespec.core._accepted import Accepted
from treespec.core._beams import pack_beams, prefix_tree
from treespec.core._best_first import best_first
from treespec.core._draft import TreeDraft
from treespec.core._kv import compact_kv, compact_paged_kv
from treespec.core._masks import attention_mask, bit_mask, position_ids
from treespec.core._prune import prune
from treespec.core._results import HedgeNode, PackedBeams, Pruned, TreeRow
from treespec.core._sampling import accept_rejection, accept_sampled
from treespec.core._shape import MAX_NODES, MAX_RANK, TreeShape
from treespec.core._slots import paged_slots
from treespec.core._topology import Topology
from treespec.core._truncate import truncate
from treespec.core._unpack import gather_path, unpack
from treespec.planning._plan import Plan, plan
from treespec.planning._rates import RateCounter
from treespec.planning._search import best_topology, expected_tokens
from treespec.speculation._arguments import Proposal
from treespec.speculation._speculator import Speculator

__version__ = "0.1.0"

__all__ = [
    "MAX_NODES",
    "MAX_RANK",
    "Accepted",
    "HedgeNode",
    "PackedBeams",
    "Plan",
    "Proposal",
    "Pruned",
    "RateCounter",
    "Speculator",
    "Topology",
    "Tree",
    "TreeDraft",
    "TreeRow",
    "TreeShape",
    "accept",
    "accept_greedy",
    "accept_rejection",
    "accept_sampled",
    "attention_mask",
    "best_first",
    "best_topology",
    "bit_mask",
    "compact_kv",
    "compact_paged_kv",
    "drafters",
    "expected_tokens",
    "formats",
    "gather_path",
    "get_include",
    "pack_beams",
    "paged_slots",
    "plan",
    "position_ids",
    "prefix_tree",
    "prune",
    "truncate",
    "unpack",
]
