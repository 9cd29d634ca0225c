"""Drafting with a smaller model that has the target's tokenizer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from treespec.core._accepted import Accepted
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology, in_choice_order
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents, feed_chains
from treespec.decode._devices import HOST
from treespec.decode._drafts import ManagedDrafter
from treespec.decode._growth import Frontier, Shaped, grow
from treespec.decode._protocols import State
from treespec.drafters._drafters import as_topology
from treespec.drafters._protocol import Draft, Drafting
from treespec.hf._probe import takes_tree_attention
from treespec.hf._support import check_model, unwrapped
from treespec.hf._target import ModelTarget, position_limit
from treespec.modeling._attention import OwnAttention, TreeAttention
from treespec.modeling._cache import BorrowedCache, layer_windows

LONGEST_BACKLOG = 128  # tokens that the draft model has not read, as while it rests


class ModelDrafter:
    """Fills `shape` with a draft model's top-k tokens, in one forward pass a depth for a batch.

    The shape is ``2,2,2,1`` unless given. The model must have the target's tokenizer.
    """

    def __init__(self, model: Any, shape: TreeShape | Topology | None = None) -> None:
        self._model = unwrapped(model)
        check_model(self._model)
        self._topology = in_choice_order(
            as_topology(TreeShape([2, 2, 2, 1]) if shape is None else shape)
        )

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        return _Request(BatchModelDrafter(self, captured=False), prompt)


class BatchModelDrafter(ManagedDrafter):
    """A ModelDrafter's work on one call. Between steps, its cache holds text alone."""

    layers: tuple[int, ...] = ()

    def __init__(self, drafter: ModelDrafter, captured: bool) -> None:
        self.model, self.topology, self.captured = drafter._model, drafter._topology, captured
        self.target: ModelTarget | None = None  # None once the text is too long for the model
        self.depth = 0  # of the next draft

    def prefill(self, tokens: Tensor, output: object, state: State) -> None:
        length = tokens.shape[1]
        self.plan = Shaped(self.topology, state.root.device)
        self.chain_width = 1 + self.plan.depth  # A step emits no more.
        # Tokens not yet cached, of which the root is the last.
        self.pending = state.root[:, None].repeat(1, LONGEST_BACKLOG + 2 * self.chain_width)
        self.counts, self.fed = torch.ones_like(state.root), torch.zeros_like(state.root)
        if length >= position_limit(self.model):
            return
        # With the root, so that there is a token to read. The first draft reads it again.
        text, mask = torch.cat([tokens, state.root[:, None]], 1), state.padding_mask
        real = torch.ones_like(text)
        if mask is not None:
            real[:, :-1] = mask[:, -length:]
        positions, cache, model = (real.cumsum(1) - 1).clamp(min=0), DynamicCache(), self.model
        vocabulary = model.get_input_embeddings().weight.shape[0]
        model(
            input_ids=text.clamp(0, vocabulary - 1).to(model.device),
            attention_mask=real.to(model.device),
            position_ids=positions.to(model.device),
            cache=cache,
            use_cache=True,
            **{"logits_to_keep": 1} if model._supports_logits_to_keep() else {},
        )
        past, position = torch.full_like(state.root, length), positions[:, -1].clone()
        self.own = replace(state, past=past, position=position, remaining=state.remaining.clone())
        self.remaining = state.remaining
        attention = TreeAttention if takes_tree_attention(model) else OwnAttention
        borrowed = BorrowedCache(cache, layer_windows(model), real)
        borrowed.release_source()
        self.target = ModelTarget(model, borrowed, self.own, attention, captured=self.captured)

    def prepare(self, nodes: int, cost: float = 0) -> bool:
        target, earlier = self.target, self.depth
        if target is None:
            return False
        lengths, counts = torch.stack([self.own.past, self.counts]).tolist()
        live = self.remaining.nonzero()[:, 0].tolist()
        ends = [length + count for length, count in zip(lengths, counts, strict=True)]
        free = target.limit + 1 - max(ends)  # slots, from the furthest root on
        if free < (self.chain_width if self.captured else 1):
            self.target = None
            return True
        moved = False
        if max(counts) > (self.chain_width if nodes else LONGEST_BACKLOG):
            moved, counts = self._catch_up(target, lengths, counts), [1] * len(counts)
        if not nodes:
            return moved
        self.depth = min(nodes, sum(size <= free for size in self.plan.sizes))
        self.width = self.chain_width if self.captured else max(counts)
        self.rows = sum(counts[at] for at in live) if target.packs and not self.captured else None
        self.live = len(live) if self.rows else len(counts)
        # One span of slots serves all passes: from the shortest cache to the last branch.
        widest = self.plan.sizes[self.depth - 1] if self.depth else 1
        reach = max(self.width, max(ends) - 1 + widest - max(lengths))
        moved |= target.reserve(lengths, list(range(len(lengths))), reach)
        return moved or self.depth != earlier

    def _catch_up(self, target: ModelTarget, lengths: list[int], counts: list[int]) -> bool:
        """Caches all pending tokens but the roots."""
        pending = self.pending.clamp(0, target.vocabulary - 1).tolist()
        chains = [tokens[: count - 1] for tokens, count in zip(pending, counts, strict=True)]
        self.pending[:, 0] = self.pending.gather(1, self.counts[:, None] - 1)[:, 0]
        self.counts.fill_(1)
        return feed_chains(target, self.own, lengths, chains)

    def propose(self, state: State, *, out: Tree) -> Tensor:
        return grow(state.root, self._after, self.plan, self.depth * bool(self.target), out)

    def _after_text(self) -> Tensor:
        """The logits after the roots, ``[B, 1, V]``."""
        self.fed.copy_(self.counts * (self.remaining > 0))
        chain = self.pending[:, : self.width], chain_parents(self.counts, self.width)
        logits = self._run(*chain, torch.zeros_like(self.counts), self.rows)
        last = (self.counts - 1).to(logits.device)
        return logits[torch.arange(len(last), device=last.device), last][:, None]

    def _after(self, frontier: Frontier) -> Tensor:
        if not frontier.depth:
            return self._after_text()
        rows = self.live * frontier.tokens.shape[1]
        logits = self._run(frontier.tokens, frontier.parents, self.counts - 1, rows)
        return logits[:, -frontier.width :]

    def _run(self, tokens: Tensor, parents: Tensor, ahead: Tensor, rows: int | None) -> Tensor:
        assert self.target is not None
        own, remaining = self.own, (self.remaining > 0) * self.chain_width
        state = replace(
            own, past=own.past + ahead, position=own.position + ahead, remaining=remaining
        )
        # The target's vocabulary may be the larger one.
        tree = Tree(tokens.clamp(0, self.target.vocabulary - 1), parents)
        return self.target.verify(tree, state, rows or tokens.numel()).logits

    def commit(self, tree: object, accepted: Accepted, output: object, state: object) -> None:
        if self.target is None:
            return
        self.own.past.add_(self.fed)
        self.own.position.add_(self.fed)
        self.counts.sub_(self.fed)
        self.fed.zero_()
        tokens = accepted.tokens[:, : self.chain_width]
        places = self.counts[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        self.pending.scatter_(1, places, tokens)
        self.counts.add_(accepted.counts.clamp(max=self.chain_width))


class _Request:
    """A batch of one, behind the protocol of `Drafting`."""

    @torch.no_grad()
    def __init__(self, batch: BatchModelDrafter, prompt: list[int]) -> None:
        self.batch, text = batch, torch.tensor([prompt], device=HOST)
        self.state = State(*text.new_tensor([[prompt[-1]], [0], [0], [2**60], [0]]))
        batch.prefill(text[:, :-1], None, self.state)

    @torch.no_grad()
    def propose(self, nodes: int) -> Draft:
        if not nodes:
            return Draft(self.state.root.numpy().copy(), np.zeros(1, np.int64), np.zeros(1))
        self.batch.prepare(nodes)
        tree = Tree.empty(self.batch.topology.width, batch=1, like=self.state.root)
        logprobs = self.batch.propose(self.state, out=tree)
        fields = tree.tokens, tree.parents, logprobs.double()
        return Draft(*(each[0, : tree.sizes[0]].numpy() for each in fields))

    @torch.no_grad()
    def update(self, tree: Tree, accepted: Accepted, logits: Any) -> None:
        for token in accepted.tolist():
            self.state.root[0] = token
            path = Accepted([[0]], [[token]], [1]).to(self.state.root)
            self.batch.commit(None, path, None, None)
            self.batch.prepare(0)
