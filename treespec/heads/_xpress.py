"""XPress: DFlash, with a bias on the logits from a small causal mixer over the path.

Other engines find a single path by parallel Jacobi iterations. Here the tree grows one depth at a
time, which gives the scores that those iterations converge to.
"""

import torch
from torch import Tensor, nn

from treespec.heads._cache import HeadCache
from treespec.heads._description import Description
from treespec.heads._dflash import Corrected
from treespec.heads._growth import Expand, Frontier
from treespec.heads._head import Span


class RefinerHead(nn.Module):
    def __init__(self, description: Description, rows: int) -> None:
        super().__init__()
        width, rank = description.layer.hidden_size, description.size("refiner_head.down_h.weight")
        inner = description.size("refiner_head.mlp_up.weight")
        self.token_embed = nn.Embedding(description.layer.vocab_size, rank)
        self.down_h, self.down_g = (nn.Linear(width, rank, bias=False) for _ in range(2))
        self.in_proj = nn.Linear(3 * rank, rank, bias=False)
        self.mix_l = nn.Parameter(torch.empty(rank, rows, rows))
        self.mlp_gate, self.mlp_up = (nn.Linear(rank, inner, bias=False) for _ in range(2))
        self.mlp_down = nn.Linear(inner, rank, bias=False)
        self.readout = nn.Linear(rank, description.draft_vocabulary, bias=False)

    def inputs(self, block: Tensor, row: int, previous: Tensor) -> Tensor:
        """Returns the mixer's input for the block's `row`, once for each possible previous token.

        `previous` holds those tokens' embeddings. Both it and the result are ``[B, N, rank]``.
        """
        parts = self.down_h(block[:, row, None]), self.down_g(block.mean(1, keepdim=True)), previous
        joined: Tensor = self.in_proj(torch.cat([each.expand_as(previous) for each in parts], -1))
        return joined

    def forward(self, path: Tensor) -> Tensor:
        """Returns the last row's bias, from the inputs of all rows so far, ``[B, N, rows,
        rank]``.
        """
        row = path.shape[2] - 1
        mixed = path[:, :, row] + (path * self.mix_l[:, row, : row + 1].T).sum(2)
        gated = nn.functional.silu(self.mlp_gate(mixed)) * self.mlp_up(mixed)
        bias: Tensor = self.readout(mixed + self.mlp_down(gated))
        return bias


class XPress(Corrected):
    def build(self, description: Description) -> None:
        super().build(description)
        self.refiner_head = RefinerHead(description, self.scratch)

    def read(self, text: Span, context: HeadCache) -> Tensor:
        """Caches the text, and returns its embeddings: a draft needs the token before the root."""
        super().read(text, context)
        tokens = torch.cat([text.first[:, None], text.following[:, :-1]], 1)
        embedded: Tensor = self.refiner_head.token_embed(tokens)
        return embedded

    def corrector(self, block: Tensor, last: Tensor) -> Expand:
        refiner, rank = self.refiner_head, last.shape[2]
        path = refiner.inputs(block, 0, last) if self.skipped else last[..., :0]

        def correct(frontier: Frontier) -> Tensor:
            nonlocal path
            previous = refiner.token_embed(frontier.last_tokens.to(block.device))
            row_inputs = refiner.inputs(block, self.skipped + frontier.depth, previous)
            path = torch.cat([frontier.inherit(path), row_inputs], -1)
            bias: Tensor = refiner(path.unflatten(-1, (-1, rank)))
            return bias

        return correct
