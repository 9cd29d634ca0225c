"""The interface of a draft head, and its two ways to draft: in parallel or autoregressively."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from treespec.core._best_first import best_first
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents
from treespec.decode._protocols import State
from treespec.heads._cache import HeadCache, MakeAttention
from treespec.heads._growth import Beam, Branching, Expand, Frontier, grow, top
from treespec.heads._trial import Trial
from treespec.targets._attention import TreeAttention
from treespec.targets._models import device_of, text_config

DEEPEST = 255  # the most tokens that a head's config may ask to draft in a chain
RANKS = 16  # the candidates that a parallel head keeps at each depth


class TargetParts(NamedTuple):
    """All that a head with its own checkpoint needs of its target."""

    config: Any  # the config of the text model
    embedding: Any
    unembedding: Any
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, model: Any) -> Self:
        embedding, last = model.get_input_embeddings(), model.get_output_embeddings()
        return cls(text_config(model), embedding, last, device_of(model), embedding.weight.dtype)


def check_fit(*sizes: tuple[str, Any, Any]) -> None:
    """Raises a ValueError if the target differs from what a head needs.

    Each argument is a triple: a property's name, the value that the head needs or None if the head
    does not say, and the target's value.
    """
    for what, needed, found in sizes:
        if needed is not None and needed != found:
            raise ValueError(f"it is for a target whose {what} is {needed}, not {found}")


def checked_depth(depth: int, key: str) -> int:
    if not 1 <= depth <= DEEPEST:
        raise ValueError(f"its {key} is out of range: a head must draft 1 to {DEEPEST} tokens")
    return depth


def masked_chain(root: Tensor, size: int) -> Tree:
    """Returns chains of `size` rows, for a root and its mask tokens. Their tokens are not used."""
    return Tree(root[:, None].repeat(1, size), chain_parents(torch.full_like(root, size), size))


class Span(NamedTuple):
    """Consecutive tokens that the target has read, ``[B, N]``."""

    features: Tensor  # what `Head.project` made of their hidden states, [B, N, C]
    first: Tensor  # [B]: the first token
    following: Tensor  # the token after each
    positions: Tensor
    chain: Tree  # a chain of these tokens, whose sizes say how many are real


class Head(torch.nn.Module):
    """A draft head. It holds no state of any request, so calls and threads can share it."""

    config: Any  # of its decoder layers
    state_layers: tuple[int, ...]  # indices into the target's hidden_states
    vocabulary: int  # the number of tokens that the head can embed
    depth = 0  # the depth of the deepest draft, or 0 for no limit
    # The most cache rows that one draft writes, besides one for each row that has children. For a
    # DFlash head it is the block size.
    scratch = 0
    attention: MakeAttention = TreeAttention
    windows: list[int | None]  # the sliding window, if any, of each layer that has a cache
    # A sample row of keys and values for each of those layers, [1, KV, 1, D], to size the cache.
    cached: list[tuple[Tensor, Tensor]]
    # The target's token for each draft token, or None if the two vocabularies are the same.
    target_tokens: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.trial = Trial()

    def passes(self, levels: int) -> int:
        """Returns how many passes the head takes to draft that many levels."""
        return levels

    def borrowed_unembedding(self) -> list[Any]:
        """Returns the target's output layer if the head uses it, as it is no module of the head."""
        return []

    def project(self, states: list[Tensor]) -> Tensor:
        """Combines the target's hidden states, from the layers in `reads`, into features.

        A token's features depend only on that token's hidden states.
        """
        return states[0]

    def in_target(self, indices: Tensor) -> Tensor:
        """Maps indices in the head's vocabulary to the target's tokens."""
        tokens = self.target_tokens
        return indices if tokens is None else tokens.to(indices.device)[indices]

    def read(self, text: Span, context: HeadCache) -> Tensor:
        """Caches the text. Returns, for each row, the state that a draft after it starts from."""
        raise NotImplementedError

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        """Returns the function that `grow` calls for each level's logits.

        `last`, ``[B, 1, C]``, is what `read` returned for the token before the root.
        """
        raise NotImplementedError

    def propose(
        self, last: Tensor, state: State, context: HeadCache, plan: Branching, out: Tree
    ) -> Tensor:
        expand = self.expander(last, state, context)
        return grow(state.root, expand, plan, self.depth or plan.depth, out, self.in_target)


class Parallel(Head):
    """A head that scores every depth in one pass."""

    def passes(self, levels: int) -> int:
        return 1

    def table(self, last: Tensor, state: State, context: HeadCache, depth: int) -> Tensor:
        """The logits at each depth, ``[B, depth, V]``."""
        raise NotImplementedError

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        logits = self.table(last, state, context, self.depth)
        return lambda frontier: logits[:, frontier.depth, None].expand(-1, frontier.width, -1)

    def propose(
        self, last: Tensor, state: State, context: HeadCache, plan: Branching, out: Tree
    ) -> Tensor:
        if isinstance(plan, Beam):
            return self.best_tree(last, state, context, plan.depth, out)
        return super().propose(last, state, context, plan, out)

    def best_tree(
        self, last: Tensor, state: State, context: HeadCache, depth: int, out: Tree
    ) -> Tensor:
        """Fills `out` with the likeliest paths, and returns each row's log-probability.

        No score depends on the parent, so the paths come straight from the table.
        """
        logits = self.table(last, state, context, depth)
        logprobs, indices = top(logits.float().log_softmax(-1), RANKS, state.root.device)
        tokens = self.in_target(indices)
        best_first(tokens, logprobs, state.root, nodes=out.width - 1, out=out)
        lines = (out.depths - 1).clamp_(min=0)[..., None]
        is_row_token = tokens.take_along_dim(lines, 1) == out.tokens[..., None]
        return logprobs.take_along_dim(lines, 1).where(is_row_token, -torch.inf).amax(-1)


class Autoregressive(Head):
    """A head that drafts one level in each pass.

    A row's input is a hidden state and the token after it, and its output is the next hidden state.
    For a cached row, the input state is the target's. For a drafted row, it is the parent row's
    output.
    """

    def forward(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def read(self, text: Span, context: HeadCache) -> Tensor:
        with context.during(text.chain, text.chain.width) as mask:
            inputs = text.features, text.following, text.positions + 1
            return self.forward(*inputs, mask, context.attention)

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        hidden = last

        def expand(frontier: Frontier) -> Tensor:
            nonlocal hidden
            if frontier.depth:
                tokens = frontier.last_tokens.to(last.device)
                positions = (state.position.to(last.device) + frontier.depth)[:, None]
                inputs = frontier.inherit(hidden), tokens, positions.expand_as(tokens)
                # The root's row is cached already, as the cache's last row.
                tree = Tree(frontier.tokens, frontier.parents)
                with context.during(tree, frontier.width, first=-1) as mask:
                    hidden = self.forward(*inputs, mask, context.attention)
            return self.logits(hidden)

        return expand
