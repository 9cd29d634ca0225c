"""DSpark: DFlash, with a low-rank bias on the logits from each row's own token."""

from typing import Any

import torch
from torch import Tensor, nn

from treespec.decode._protocols import State
from treespec.heads._checkpoint import Settings
from treespec.heads._context import Context
from treespec.heads._dflash import DFlash
from treespec.heads._growth import Expand, Frontier
from treespec.heads._head import Head


class Markov(nn.Module):
    def __init__(self, kind: str, rank: int, width: int, vocabulary: int, outputs: int) -> None:
        super().__init__()
        self.kind, self.rank = kind, rank
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)
        if kind == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        elif kind == "rnn":
            self.joint_proj = nn.Linear(width + 2 * rank, 3 * rank)
        elif kind != "vanilla":
            raise ValueError(f"treespec has no markov_head_type={kind!r}")

    def forward(self, tokens: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The bias, and the memory for the rows' children."""
        code = self.markov_w1(tokens)
        if self.kind == "gated":
            code = code * self.gate_proj(torch.cat([hidden, code], -1)).sigmoid()
        elif self.kind == "rnn":
            keep, new, code = self.joint_proj(torch.cat([memory, code, hidden], -1)).chunk(3, -1)
            memory, code = new.tanh().lerp(memory, keep.sigmoid()), code.tanh()
        return self.markov_w2(code), memory


class DSpark(DFlash):
    root_predicts = True
    propose: Any = Head.propose  # The scores depend on the parent, so there is no one table.

    def extend(self, top: Settings) -> None:
        kind, rank = top.get("markov_head_type", str, "vanilla"), top.get("markov_rank", int, 256)
        top.known |= {"enable_confidence_head", "confidence_head_with_markov"}
        sizes = self.target_width, self.config.vocab_size, self.draft_vocabulary
        self.markov_head = Markov(kind, rank, *sizes) if rank else None

    def expander(self, last: Tensor, state: State, context: Context) -> Expand:
        if (markov := self.markov_head) is None:
            return super().expander(last, state, context)
        hidden = self.block(last, state, context)
        logits, memory = self.unembed(hidden), hidden.new_zeros(len(hidden), 1, markov.rank)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal memory
            own = hidden[:, frontier.depth, None].expand(-1, frontier.width, -1)
            bias, memory = markov(
                frontier.last_tokens.to(own.device), own, frontier.inherit(memory)
            )
            return logits[:, frontier.depth, None].add(bias)

        return expand
