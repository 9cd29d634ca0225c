"""Drafting with a smaller model that has the target's tokenizer."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology, in_choice_order
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents, feed_chains
from treespec.decode._devices import HOST
from treespec.decode._drafts import ManagedDrafter, real_tokens
from treespec.decode._growth import Frontier, Shaped, grow
from treespec.decode._protocols import State
from treespec.drafters._drafters import as_topology
from treespec.drafters._protocol import Draft, Drafting
from treespec.hf._method import attention_for_drafting
from treespec.hf._obstacles import Obstacle
from treespec.hf._row_inputs import RowInputs, takes_positions
from treespec.hf._support import check_model, refuse
from treespec.hf._tree_target import TreeTarget
from treespec.hf._wrappers import unwrapped
from treespec.modeling import _transformers
from treespec.modeling._attention import Attention
from treespec.modeling._cache import new_cache
from treespec.modeling._cpu import CpuLayers
from treespec.modeling._models import device_of, position_limit, weights_in_pass

LONGEST_BACKLOG = 128  # tokens that the draft model has not read, as while it rests


class ModelDrafter:
    """Fills `shape` with a draft model's top-k tokens, in one forward pass a depth for a batch.

    The shape is ``2,2,2,1`` unless given. The model must have the target's tokenizer.
    """

    def __init__(self, model: Any, shape: TreeShape | Topology | None = None) -> None:
        self._model = unwrapped(model)
        check_model(self._model)
        _attention_of(self._model)
        self._topology = in_choice_order(
            as_topology(TreeShape([2, 2, 2, 1]) if shape is None else shape)
        )

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        return _Request(BatchModelDrafter(self, captured=False), prompt)


def _attention_of(model: Any) -> type[Attention]:
    try:
        return attention_for_drafting(model)
    except Obstacle as obstacle:
        refuse(f"{type(model).__name__} as a draft model", f"{obstacle}, so use another drafter")


class BatchModelDrafter(ManagedDrafter):
    """A ModelDrafter's work on one call. Between steps, its cache holds text alone."""

    layers: tuple[int, ...] = ()

    def __init__(self, drafter: ModelDrafter, captured: bool) -> None:
        self.model, self.topology, self.captured = drafter._model, drafter._topology, captured
        self.target: TreeTarget | None = None  # None once the text is too long for the model
        self.depth = 0  # of the next draft
        self.weights = weights_in_pass(self.model)

    def prefill(self, tokens: Tensor, output: object, state: State) -> None:
        length = tokens.shape[1]
        self.plan = Shaped(self.topology, state.root.device)
        self.chain_width = 1 + self.plan.depth  # A step emits no more.
        # Tokens not yet cached, of which the root is the last.
        self.pending = state.root[:, None].repeat(1, LONGEST_BACKLOG + 2 * self.chain_width)
        self.counts, self.fed = torch.ones_like(state.root), torch.zeros_like(state.root)
        if length >= position_limit(self.model):
            return
        model, real = self.model, real_tokens(state, length).long()
        if not length:  # The prompt was embeddings. A cache needs a slot, which nothing sees.
            tokens, real, length = state.root[:, None], torch.zeros_like(state.root)[:, None], 1
        attention, cache, device = _attention_of(model), new_cache(model), device_of(model)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        inputs = {"input_ids": tokens.clamp(0, vocabulary - 1), "attention_mask": real}
        if takes_positions(model):
            inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
        with CpuLayers(model)():
            model(
                **{name: each.to(device) for name, each in inputs.items()},
                **{_transformers.cache_keyword(model): cache},
                **_transformers.last_logits_only(model),
                use_cache=True,
            )
        past, position = torch.full_like(state.root, length), real.sum(1)
        self.own = replace(state, past=past, position=position, remaining=state.remaining.clone())
        self.remaining, rows = state.remaining, RowInputs(position - past, real)
        self.target = TreeTarget(
            model, cache, length, rows, self.own, attention, captured=self.captured
        )
        self.target.take()
        # A recurrent state moves only between steps, since drafting may be repeated.
        self.reads_ahead = not self.target.cache.recurrent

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
        most_pending = self.chain_width if self.reads_ahead else 1
        if max(counts) > (most_pending if nodes else LONGEST_BACKLOG):
            moved, counts = self._catch_up(target, lengths, counts), [1] * len(counts)
        if not nodes:
            return moved
        self.depth = min(nodes, sum(size <= free for size in self.plan.sizes))
        self.width = most_pending if self.captured else max(counts)
        self.rows = sum(counts[at] for at in live) if target.packs and not self.captured else None
        self.live = len(live) if self.rows else len(counts)
        # One span of slots serves all passes: from the shortest cache to the last branch.
        widest = self.plan.sizes[self.depth - 1] if self.depth else 1
        reach = max(self.width, max(ends) - 1 + widest - max(lengths))
        moved |= target.reserve(lengths, list(range(len(lengths))), reach)
        return moved or self.depth != earlier

    def weights_read(self) -> int:
        return self.weights * self.depth

    def _catch_up(self, target: TreeTarget, lengths: list[int], counts: list[int]) -> bool:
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
        self.fed.copy_(self.counts * (self.remaining > 0) * self.reads_ahead)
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
        remaining = (self.remaining > 0) * self.chain_width
        state = replace(self.own, past=self.own.past + ahead, remaining=remaining)
        # The target's vocabulary may be the larger one.
        tree = Tree(tokens.clamp(0, self.target.vocabulary - 1), parents)
        return self.target.verify(tree, state, rows or tokens.numel()).logits

    def commit(self, tree: object, accepted: Accepted, output: object, state: object) -> None:
        if self.target is None:
            return
        self.own.past.add_(self.fed)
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
