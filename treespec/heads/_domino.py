"""Domino: DFlash, with a bias on the logits from a GRU that reads the path's tokens."""

import torch
from torch import Tensor, nn

from treespec.heads._description import Description
from treespec.heads._dflash import Corrected
from treespec.heads._growth import Expand, Frontier


class Domino(Corrected):
    def build(self, description: Description) -> None:
        super().build(description)
        description.settings.choice("conditional_head", "gru")
        self.first_biased = description.settings.get("pure_draft_prefix_len", int, 0)
        width, size = self.config.hidden_size, description.size("prefix_gru.weight_hh", 1)
        rank = description.size("embed_proj.0.weight")
        self.prefix_gru = nn.GRUCell(width, size, bias=False)
        self.embed_proj = nn.Sequential(
            nn.Linear(width + size, rank, bias=False),
            nn.SiLU(),
            nn.Linear(rank, self.draft_vocabulary, bias=False),
        )

    def corrector(self, block: Tensor, last: Tensor) -> Expand:
        memory = block.new_zeros(len(block), 1, self.prefix_gru.hidden_size)

        def correct(frontier: Frontier) -> Tensor:
            nonlocal memory
            embedded = self.embed(frontier.last_tokens.to(block.device))
            memory = self.prefix_gru(embedded.flatten(0, 1), frontier.inherit(memory).flatten(0, 1))
            memory = memory.unflatten(0, embedded.shape[:2])
            if frontier.depth < self.first_biased:
                return block.new_zeros(1, frontier.width, 1)
            hidden = self.states_at(block, frontier.depth, frontier.width)
            bias: Tensor = self.embed_proj(torch.cat([hidden, memory], -1))
            return bias

        return correct
