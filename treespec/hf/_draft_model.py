"""Drafting with a smaller model that has the target's tokenizer."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from treespec.core._accepted import Accepted
from treespec.core._prune import prune
from treespec.core._results import Pruned
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology, in_choice_order
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents, feed_chains
from treespec.decode._devices import HOST
from treespec.decode._drafts import GrowingDrafter
from treespec.decode._protocols import State
from treespec.drafters._drafters import as_topology
from treespec.drafters._protocol import Draft, Drafting
from treespec.hf._attention import OwnAttention, TreeAttention
from treespec.hf._cache import BorrowedCache, layer_windows
from treespec.hf._probe import takes_tree_attention
from treespec.hf._support import check_model, unwrapped
from treespec.hf._target import ModelTarget, position_limit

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


class _Level(NamedTuple):
    """The pass that fills one depth."""

    branches: Tensor  # the rows above it that have children, and so go through the model
    parents: Tensor  # theirs, among themselves
    rows: slice  # the depth's own
    sources: Tensor  # for each of those, its parent among the branches
    ranks: Tensor
    top: int


class BatchModelDrafter(GrowingDrafter):
    """A ModelDrafter's work on one call. Between steps, its cache holds text alone."""

    layers: tuple[int, ...] = ()

    def __init__(self, drafter: ModelDrafter, captured: bool) -> None:
        self.model, self.topology, self.captured = drafter._model, drafter._topology, captured
        self.target: ModelTarget | None = None  # None once the text is too long for the model
        self.depth = 0  # of the next draft

    def prefill(self, tokens: Tensor, output: object, state: State) -> None:
        length = tokens.shape[1]
        self.levels = _levels(self.topology, state.root.device)
        self.parents = state.root.new_tensor(self.topology.parents)
        self.chain_width = 1 + len(self.levels)  # A step emits no more.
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

    def reserve(self, nodes: int) -> bool:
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
        self.depth = min(nodes, sum(len(level.branches) <= free for level in self.levels))
        self.width = self.chain_width if self.captured else max(counts)
        self.rows = sum(counts[at] for at in live) if target.packs and not self.captured else None
        self.live = len(live) if self.rows else len(counts)
        # One span of slots serves all passes: from the shortest cache to the last branch.
        widest = len(self.levels[self.depth - 1].branches) if self.depth else 1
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
        tokens = state.root[:, None].repeat(1, len(self.parents))
        logprobs = torch.zeros_like(tokens, dtype=torch.float32)
        levels = [] if self.target is None else self.levels[: self.depth]
        for level in levels:
            logits = self._after_text() if level is levels[0] else self._after(level, tokens)
            best = logits.float().log_softmax(-1).topk(min(level.top, logits.shape[-1]))
            values, indices = (each.to(tokens.device) for each in best)
            places = slice(None), level.sources, level.ranks.clamp(max=values.shape[-1] - 1)
            logprobs[:, level.rows], tokens[:, level.rows] = values[places], indices[places]
        size = levels[-1].rows.stop if levels else 1
        drafted = Tree(tokens[:, :size], self.parents[:size].expand(len(tokens), -1))
        kept = Pruned(out, torch.empty_like(out.tokens))
        prune(drafted, logprobs[:, :size], nodes=out.width - 1, out=kept)
        return logprobs.gather(1, kept.rows.clamp(min=0))

    def _after_text(self) -> Tensor:
        """The logits after the roots, ``[B, 1, V]``."""
        self.fed.copy_(self.counts * (self.remaining > 0))
        chain = self.pending[:, : self.width], chain_parents(self.counts, self.width)
        logits = self._run(*chain, torch.zeros_like(self.counts), self.rows)
        last = (self.counts - 1).to(logits.device)
        return logits[torch.arange(len(last), device=last.device), last][:, None]

    def _after(self, level: _Level, tokens: Tensor) -> Tensor:
        parents = level.parents.expand(len(tokens), -1)
        rows = self.live * len(level.branches)
        return self._run(tokens[:, level.branches], parents, self.counts - 1, rows)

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


def _levels(topology: Topology, device: torch.device) -> list[_Level]:
    parents, depths, levels = topology.parents, topology.depths, []
    for depth in range(1, depths[-1] + 1):
        rows = slice(*depths.searchsorted([depth, depth + 1]).tolist())
        branches, ranks = np.unique(parents[1 : rows.stop]), topology.ranks[rows]
        among_branches = (branches.searchsorted(parents[each]) for each in (branches, rows))
        own, above, sources, places = (
            torch.tensor(each, dtype=torch.long, device=device)
            for each in (branches, *among_branches, ranks)
        )
        levels.append(_Level(own, above, rows, sources, places, int(ranks.max()) + 1))
    return levels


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
        self.batch.reserve(nodes)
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
            self.batch.reserve(0)
