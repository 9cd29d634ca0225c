"""Growing a batch of draft trees level by level, with one pass of the drafter for each level."""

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

BEAM = 8  # the paths that get children at each level, and the children that each gets
# The tokens that children are expected to add to an accepted row, less the cost of verifying them.
CHILD_GAIN = 0.35


class Frontier(NamedTuple):
    """The tree of the rows that were chosen to get children.

    Its last `width` rows are at `depth`, and their children are the next to be drafted.
    """

    depth: int
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    sources: Tensor  # [B, width]: each last row's parent, among the previous frontier's last rows

    @property
    def width(self) -> int:
        return self.sources.shape[1]

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens[:, -self.width :]

    def inherit(self, values: Tensor) -> Tensor:
        """Gives each of the last rows its parent's values.

        `values` is ``[B, previous width, C]``, and the result is ``[B, width, C]``.
        """
        return values.take_along_dim(self.sources.to(values.device)[..., None], 1)


# Runs the drafter, and returns the logits after the frontier's last rows, [B, width, V].
Expand = Callable[[Frontier], Tensor]


class Branching(Protocol):
    """Chooses the rows of a tree as `grow` builds it."""

    depth: int

    def children(self, level: int, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Chooses the children of the frontier's last rows, given the `logprobs` after those rows.

        Returns each child's parent among those rows, its index in the drafter's vocabulary, and its
        log-probability.
        """

    def branches(self, level: int, scores: list[Tensor]) -> Tensor | None:
        """Returns which of the newest children get children in turn, or None to stop growing.

        `scores` has, for each level so far, the log-probability of the path to each row.
        """


class Shaped:
    """A `Branching` that fills a fixed topology. The topology's rows must be in order of depth."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        parents, depths = topology.parents, topology.depths
        self.depth, self.levels, self.tops = int(depths[-1]), [], []
        self.sizes: list[int] = []  # the number of rows in each level's `Frontier`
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
    """A `Branching` that gives children to each level's likeliest paths, as EAGLE-2 does.

    `level_cost` is the time of one drafter pass, in tokens. If it is given, the beam reads the
    scores on the host. It then skips the rows that cannot be among the best `nodes`, and stops at
    the first level whose expected gain does not exceed that cost.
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
    plan: Branching,
    depth: int,
    out: Tree,
    in_target: Callable[[Tensor], Tensor] = lambda indices: indices,
) -> Tensor:
    """Fills `out` with the likeliest rows down to `depth`, and returns their log-probabilities.

    `in_target` gives the target's token for each of the drafter's, if their vocabularies differ.
    """
    zero = torch.zeros_like(root)[:, None]
    tokens, parents, logprobs = [root[:, None]], [zero], [zero.float()]
    frontier = Frontier(0, tokens[0], zero, zero)
    rows, parent_scores, scores = zero, logprobs[0], []
    for level in range(depth := min(depth, plan.depth)):
        first = sum(each.shape[1] for each in tokens)
        sources, indices, child_logprobs = plan.children(
            level, expand(frontier).float().log_softmax(-1)
        )
        tokens.append(in_target(indices))
        parents.append(rows.gather(1, sources))
        logprobs.append(child_logprobs)
        scores.append(parent_scores.gather(1, sources) + child_logprobs)
        if level + 1 == depth or (chosen := plan.branches(level, scores)) is None:
            break
        rows, parent_scores, sources = (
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
    return _prune_levels(tokens, parents, logprobs, out)


def best_paths(root: Tensor, candidates: Tensor, lattice: Tensor, out: Tree) -> Tensor:
    """Fills `out` with a lattice's likeliest paths, and returns each row's log-probability.

    `candidates`, ``[B, D, K]``, are each depth's tokens. `lattice`, ``[B, D, K, K]``, has their
    log-probabilities after each candidate of the depth before, or after the root for the first
    depth. The search is exact: a tree cannot have more paths of one depth than it has nodes, and
    the beam is that wide.
    """
    zero, count = torch.zeros_like(root)[:, None], candidates.shape[2]
    tokens, parents, logprobs = [root[:, None]], [zero], [zero.float()]
    ranks, scores, first = zero, logprobs[0], 0  # of the last level's rows
    for level in range(candidates.shape[1]):
        child_logprobs = lattice[:, level].take_along_dim(ranks[..., None], 1)
        scores, chosen = top(
            (scores[..., None] + child_logprobs).flatten(1), out.width - 1, root.device
        )
        ranks = chosen % count
        parents.append(first + chosen // count)
        first += tokens[-1].shape[1]
        tokens.append(candidates[:, level].gather(1, ranks))
        logprobs.append(child_logprobs.flatten(1).gather(1, chosen))
    return _prune_levels(tokens, parents, logprobs, out)


def _prune_levels(
    tokens: list[Tensor], parents: list[Tensor], logprobs: list[Tensor], out: Tree
) -> Tensor:
    """Prunes a tree, given level by level, into `out`. Returns the kept rows' log-probabilities."""
    drafted = Tree(torch.cat(tokens, 1), torch.cat(parents, 1))
    row_logprobs = torch.cat(logprobs, 1)
    kept = Pruned(out, torch.empty_like(out.tokens))
    prune(drafted, row_logprobs, nodes=out.width - 1, out=kept)
    return row_logprobs.gather(1, kept.rows.clamp(min=0))
