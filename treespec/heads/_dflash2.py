"""DFlash2: DFlash that also scores each pair of candidates at neighbouring depths."""

import torch
from torch import Tensor, nn

from treespec.core._tree import Tree
from treespec.decode._protocols import State
from treespec.heads._cache import HeadCache
from treespec.heads._description import Description
from treespec.heads._dflash import DFlash
from treespec.heads._growth import Expand, Frontier, best_paths


class Selector(nn.Module):
    def __init__(self, vocabulary: int, width: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocabulary, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocabulary, rank))
        self.hidden_projection = nn.Linear(width, rank, bias=False)

    def forward(self, hidden: Tensor, parents: Tensor, children: Tensor) -> Tensor:
        """Scores every pair of a parent token and a child token at each depth, ``[B, D, P, K]``.

        `hidden` is ``[B, D, H]``, `parents` is ``[B, D, P]`` and `children` is ``[B, D, K]``.
        """
        codes = self.predecessor_codebook[parents] * self.hidden_projection(hidden)[:, :, None]
        scores: Tensor = codes @ self.successor_codebook[children].mT
        return scores


class DFlash2(DFlash):
    def build(self, description: Description) -> None:
        super().build(description)
        self.ranks = description.settings.get("selector_top_k", int, 16)
        if not 1 <= self.ranks <= (most := min(256, self.draft_vocabulary)):
            raise ValueError(f"its selector_top_k must be in 1..{most}, got {self.ranks}")
        rank = description.size("candidate_selector.hidden_projection.weight")
        self.candidate_selector = Selector(self.vocabulary, self.config.hidden_size, rank)

    def candidates(self, block: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each depth's hidden states, and the logits and indices of its top `ranks` tokens.

        No other token can be drafted at that depth.
        """
        logits, indices = self.logits(block, depth).topk(self.ranks)
        return block[:, self.skipped : self.skipped + depth], logits[:, :, None].float(), indices

    def best_tree(
        self, last: Tensor, state: State, context: HeadCache, depth: int, out: Tree
    ) -> Tensor:
        hidden, logits, indices = self.candidates(self.block(last, state, context), depth)
        tokens, root = self.in_target(indices), state.root.to(last.device)
        parents = torch.cat([root[:, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], 1)
        lattice = (logits + self.candidate_selector(hidden, parents, tokens)).log_softmax(-1)
        device = state.root.device
        return best_paths(state.root, tokens.to(device), lattice.to(device), out)

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        hidden, logits, indices = self.candidates(self.block(last, state, context), self.depth)

        def expand(frontier: Frontier) -> Tensor:
            at_depth = slice(None), slice(frontier.depth, frontier.depth + 1)
            parents = frontier.last_tokens.to(last.device)[:, None]
            pairs = self.candidate_selector(
                hidden[at_depth], parents, self.in_target(indices[at_depth])
            )
            scores: Tensor = (logits[at_depth] + pairs)[:, 0]
            unscored = scores.new_full((*scores.shape[:2], self.draft_vocabulary), -torch.inf)
            return unscored.scatter_(-1, indices[at_depth].expand_as(scores), scores)

        return expand
