"""Caching tokens that are already known."""

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._protocols import State, Target


def chain_parents(sizes: Tensor, width: int) -> Tensor:
    """``[B, width]``: chains of those sizes, padded."""
    rows = torch.arange(width, device=sizes.device)
    return torch.where(rows < sizes[:, None], (rows - 1).clamp_(min=0), rows)


def feed_chains(target: Target, state: State, lengths: list[int], chains: list[list[int]]) -> bool:
    """Adds each request's tokens to its cache, and advances `state` and `lengths` past them.

    Returns whether a buffer has moved.
    """
    sizes = list(map(len, chains))
    width, fed = max(sizes), [at for at, size in enumerate(sizes) if size]
    tokens = state.root.new_tensor([chain + [0] * (width - len(chain)) for chain in chains])
    state.remaining.copy_(state.root.new_tensor(sizes))
    moved = target.reserve(lengths, fed, width)
    tree = Tree(tokens, chain_parents(state.remaining, width))
    output = target.verify(tree, state, sum(sizes) if target.packs else tokens.numel())
    whole = Accepted.empty(width, batch=len(sizes), like=tokens)
    rows = torch.arange(width, device=tokens.device)
    whole.rows.copy_(rows.where(rows < state.remaining[:, None], -1))
    whole.counts.copy_(state.remaining)
    target.commit(whole, output, state)
    state.past.add_(state.remaining)
    state.position.add_(state.remaining)
    lengths[:] = [length + size for length, size in zip(lengths, sizes, strict=True)]
    return moved
