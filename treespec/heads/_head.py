"""What every family of heads provides, and the part that EAGLE-3 and MTP share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._protocols import State
from treespec.heads._context import Context, MakeAttention
from treespec.heads._growth import Expand, Frontier, Plan, grow
from treespec.targets._attention import TreeAttention


def check_fit(*sizes: tuple[str, Any, Any]) -> None:
    """Each is a name, what a head needs or None if it does not say, and what the target has."""
    for what, needed, found in sizes:
        if needed is not None and needed != found:
            raise ValueError(f"it is for a target whose {what} is {needed}, not {found}")


class Text(NamedTuple):
    """Consecutive tokens that the target has read, ``[B, N]``."""

    states: list[Tensor]  # the hidden states that the head reads, [B, N, H] each
    following: Tensor  # the token after each
    positions: Tensor
    chain: Tree  # whose sizes say how many are real


class Head(torch.nn.Module):
    """Weights alone, which calls and threads can share."""

    reads: tuple[int, ...]  # indices into the target's hidden_states
    depth = 0  # of its deepest draft, or 0 for no limit
    scratch = 0  # the most rows that a draft caches, beyond one for each row with children
    attention: MakeAttention = TreeAttention
    windows: list[int | None]  # for each layer with a cache
    cached: list[tuple[Tensor, Tensor]]  # a row of keys and values for each, [1, KV, 1, D]
    target_tokens: Tensor | None = None  # the target's token for each of its own, if they differ

    def read(self, text: Text, context: Context) -> Tensor:
        """Caches the text. Returns, for each of its rows, what a draft after it starts from."""
        raise NotImplementedError

    def expander(self, last: Tensor, state: State, context: Context) -> Expand:
        """`last`, ``[B, 1, C]``, is what `read` gave for the token before the root."""
        raise NotImplementedError

    def propose(
        self, last: Tensor, state: State, context: Context, plan: Plan, out: Tree
    ) -> Tensor:
        target_tokens = (
            None if self.target_tokens is None else self.target_tokens.to(state.root.device)
        )
        expand = self.expander(last, state, context)
        return grow(state.root, expand, plan, self.depth or plan.depth, out, target_tokens)


class Autoregressive(Head):
    """A row pairs a hidden state with the token after it, and gives the next hidden state.

    In the cache that state is the target's. Below the root it is the parent row's own.
    """

    def project(self, states: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def read(self, text: Text, context: Context) -> Tensor:
        with context.during(text.chain, text.chain.width) as mask:
            inputs = self.project(text.states), text.following, text.positions + 1
            return self.forward(*inputs, mask, context.attention)

    def expander(self, last: Tensor, state: State, context: Context) -> Expand:
        hidden = last

        def expand(frontier: Frontier) -> Tensor:
            nonlocal hidden
            if frontier.depth:
                tokens = frontier.last_tokens.to(last.device)
                positions = (state.position.to(last.device) + frontier.depth)[:, None]
                inputs = frontier.inherit(hidden), tokens, positions.expand_as(tokens)
                # The root's row is the last that was cached.
                tree = Tree(frontier.tokens, frontier.parents)
                with context.during(tree, frontier.width, first=-1) as mask:
                    hidden = self.forward(*inputs, mask, context.attention)
            return self.logits(hidden)

        return expand
