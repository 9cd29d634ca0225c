"""Growing a batch of draft trees level by level, in one pass of a drafter for each."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from treespec.core._prune import prune
from treespec.core._results import Pruned
from treespec.core._topology import Topology
from treespec.core._tree import Tree

BEAM = 8
CHILD_GAIN = 0.35  # in tokens: what children add to an accepted row, less the cost of their rows


class Frontier(NamedTuple):
    """The rows that have children. The last `width` of them are at `depth`, and await theirs."""

    depth: int
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    sources: Tensor  # [B, width]: each one's parent in the frontier before

    @property
    def width(self) -> int:
        return self.sources.shape[1]

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens[:, -self.width :]

    def inherit(self, values: Tensor) -> Tensor:
        """From ``[B, the width before, C]`` to each row's parent's, ``[B, width, C]``."""
        return values.take_along_dim(self.sources.to(values.device)[..., None], 1)


Expand = Callable[[Frontier], Tensor]  # gives the logits after its last rows, [B, width, V]


class Plan(Protocol):
    depth: int

    def children(self, level: int, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each child's parent in the frontier, index in the vocabulary and log-probability."""

    def branches(self, level: int, scores: list[Tensor]) -> Tensor | None:
        """Which of the last children get children, given each level's path log-probabilities."""


class Shaped:
    """Fills a topology, whose rows must be in order of depth."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        parents, depths = topology.parents, topology.depths
        self.depth, self.levels, self.tops = int(depths[-1]), [], []
        self.sizes: list[int] = []  # of each level's Frontier
        for depth in range(1, self.depth + 1):
            rows, below = np.flatnonzero(depths == depth), parents[depths == depth + 1]
            frontier, sources = np.unique(parents[rows], return_inverse=True)
            fields = sources, topology.ranks[rows], np.unique(below) - rows[0]
            self.levels.append([torch.tensor(each, device=device).long() for each in fields])
            self.tops.append(int(topology.ranks[rows].max()) + 1)
            self.sizes.append(len(frontier) + (self.sizes[-1] if self.sizes else 0))

    def children(self, level: int, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sources, ranks, _ = self.levels[level]
        values, indices = top(logprobs, self.tops[level], sources.device)
        places = slice(None), sources, ranks.clamp(max=values.shape[-1] - 1)
        return sources.expand(len(values), -1), indices[places], values[places]

    def branches(self, level: int, scores: list[Tensor]) -> Tensor:
        return self.levels[level][2].expand(len(scores[-1]), -1)


class Beam:
    """Gives children to each level's likeliest paths, as EAGLE-2 does.

    With `level_cost`, in tokens, it reads the scores on the host. It then leaves out the rows that
    cannot be among the best `nodes`, and the levels that would not earn their pass.
    """

    def __init__(self, nodes: int, depth: int, live: Tensor, level_cost: float | None) -> None:
        self.nodes, self.depth, self.width = nodes, min(nodes, depth), min(nodes, BEAM)
        self.live, self.level_cost, self.levels = live, level_cost, 1

    def children(self, level: int, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, indices = top(logprobs, self.width, self.live.device)
        self.levels, (batch, rows, ranks) = level + 1, values.shape
        sources = torch.arange(rows * ranks, device=values.device) // ranks
        return sources.expand(batch, -1), indices.flatten(1), values.flatten(1)

    def branches(self, level: int, scores: list[Tensor]) -> Tensor | None:
        best, chosen = top(scores[-1], self.width, self.live.device)
        if self.level_cost is None:
            return chosen
        worthy = (best > math.log(max(1e-30, self.level_cost / 2))) & self.live[:, None]
        if (drafted := torch.cat(scores, 1)).shape[1] >= self.nodes:
            worthy &= best > drafted.topk(self.nodes).values[:, -1:]
        gain = CHILD_GAIN * float(best.exp().where(worthy, 0).sum(1).max())
        return chosen[:, : int(worthy.sum(1).max())] if gain > self.level_cost else None


def top(values: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    best, indices = values.topk(min(count, values.shape[-1]))
    return best.to(device), indices.to(device)


def grow(
    root: Tensor,
    expand: Expand,
    plan: Plan,
    depth: int,
    out: Tree,
    in_target: Callable[[Tensor], Tensor] = lambda indices: indices,
) -> Tensor:
    """Fills `out` with the likeliest rows down to `depth`, and returns their log-probabilities.

    `in_target` gives the target's token for each of the drafter's, if their vocabularies differ.
    """
    zero = torch.zeros_like(root)[:, None]
    tokens, parents, logprobs = [root[:, None]], [zero], [zero.float()]
    frontier, rows, above, scores = Frontier(0, tokens[0], zero, zero), zero, logprobs[0], []
    for level in range(depth := min(depth, plan.depth)):
        first = sum(each.shape[1] for each in tokens)
        sources, indices, own = plan.children(level, expand(frontier).float().log_softmax(-1))
        tokens.append(in_target(indices))
        parents.append(rows.gather(1, sources))
        logprobs.append(own)
        scores.append(above.gather(1, sources) + own)
        if level + 1 == depth or (chosen := plan.branches(level, scores)) is None:
            break
        rows, above, sources = (
            first + chosen,
            scores[-1].gather(1, chosen),
            sources.gather(1, chosen),
        )
        frontier = Frontier(
            level + 1,
            torch.cat([frontier.tokens, tokens[-1].gather(1, chosen)], 1),
            torch.cat([frontier.parents, sources + (frontier.tokens.shape[1] - frontier.width)], 1),
            sources,
        )
    return _likeliest(tokens, parents, logprobs, out)


def best_paths(root: Tensor, candidates: Tensor, lattice: Tensor, out: Tree) -> Tensor:
    """Fills `out` with the likeliest paths through a lattice, and returns as `grow` does.

    `candidates`, ``[B, D, K]``, are each depth's tokens. `lattice`, ``[B, D, K, K]``, has their
    log-probabilities after each candidate of the depth before, or at the top after the root.
    A tree holds no more paths of one depth than it has nodes, so a beam that wide loses none.
    """
    zero, count = torch.zeros_like(root)[:, None], candidates.shape[2]
    tokens, parents, logprobs = [root[:, None]], [zero], [zero.float()]
    ranks, scores, first = zero, logprobs[0], 0  # of the last level's rows
    for level in range(candidates.shape[1]):
        own = lattice[:, level].take_along_dim(ranks[..., None], 1)
        scores, chosen = top((scores[..., None] + own).flatten(1), out.width - 1, root.device)
        ranks = chosen % count
        parents.append(first + chosen // count)
        first += tokens[-1].shape[1]
        tokens.append(candidates[:, level].gather(1, ranks))
        logprobs.append(own.flatten(1).gather(1, chosen))
    return _likeliest(tokens, parents, logprobs, out)


def _likeliest(
    tokens: list[Tensor], parents: list[Tensor], logprobs: list[Tensor], out: Tree
) -> Tensor:
    """Prunes a tree that is given level by level."""
    drafted, stated = Tree(torch.cat(tokens, 1), torch.cat(parents, 1)), torch.cat(logprobs, 1)
    kept = Pruned(out, torch.empty_like(out.tokens))
    prune(drafted, stated, nodes=out.width - 1, out=kept)
    return stated.gather(1, kept.rows.clamp(min=0))
