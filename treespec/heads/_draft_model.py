"""Drafting with a smaller model that has the target's tokenizer."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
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
from treespec.decode._drafts import DeviceDrafts, real_tokens
from treespec.decode._protocols import Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import as_topology
from treespec.drafters._protocol import Draft, Drafting
from treespec.drafters._source import Step
from treespec.heads._growth import Frontier, Shaped, grow
from treespec.planning._account import Account
from treespec.speculation._draftings import Trees
from treespec.targets import _transformers
from treespec.targets._attention import Attention
from treespec.targets._cache import new_cache
from treespec.targets._models import Obstacle, device_of, position_limit
from treespec.targets._pricing import roofline_of_model
from treespec.targets._row_inputs import RowInputs, takes_positions
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._tree import TreeTarget
from treespec.targets._wrappers import unwrapped
from treespec.targets.cpu._target import tree_target
from treespec.targets.exactness._method import attention_for_drafting
from treespec.targets.exactness._refusals import check_model, refuse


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
        return _ModelDrafting(self, prompt)


def _attention_of(model: Any) -> type[Attention]:
    try:
        return attention_for_drafting(model)
    except Obstacle as obstacle:
        refuse(f"{type(model).__name__} as a draft model", f"{obstacle}, so use another drafter")


class ModelDrafts(DeviceDrafts):
    """Drafts with a smaller model for the requests in some slots.

    Between steps the draft model's cache holds only accepted text, and no drafted rows.
    """

    def __init__(self, drafter: ModelDrafter, slots: Slots, account: Account | None = None) -> None:
        super().__init__(slots, account, "model")
        self.model, topology, workspace = drafter._model, drafter._topology, slots.workspace
        self.draft_slots = Slots(workspace, len(slots), "draft")
        self._roofline = cache(partial(roofline_of_model, self.model))
        self.plan = workspace.keep("shape", lambda: Shaped(topology, workspace.device))
        self.shortcuts = Shortcuts(self.model)
        self.target: TreeTarget | None = None
        # For each slot, the tokens that the draft model has not cached yet. The last one is the
        # root. The list is empty for a free slot, and for a text that is too long for the draft
        # model.
        self.pending: list[list[int]] = [[] for _ in range(len(slots))]
        self.depth = 0  # of the next draft

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        model, tokens, length = self.model, prefill.tokens, prefill.tokens.shape[1]
        if length >= position_limit(model) or not self.slots.remaining[indices].any():
            return
        real = real_tokens(tokens, prefill.mask, length).long()
        # The prompt was given as embeddings. A cache needs at least one token, so add one that the
        # mask hides.
        if not length:
            tokens = real = tokens.new_zeros(len(tokens), length := 1)
        prompts, device = new_cache(model), device_of(model)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        inputs = {"input_ids": tokens.clamp(0, vocabulary - 1), "attention_mask": real}
        if takes_positions(model):
            inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
        given: dict[str, Any] = {name: each.to(device) for name, each in inputs.items()}
        given |= {_transformers.cache_keyword(model): prompts, "use_cache": True}
        self.shortcuts.forward(given | _transformers.last_logits_only(model))
        rows = RowInputs(real.sum(1) - length, real)
        if self.target is None:
            attention = _attention_of(model)
            self.target = tree_target(
                self.shortcuts, attention, self.draft_slots, prompts, rows, name="draft"
            )
        self.target.admit(indices, prompts, length, rows).take()
        self.draft_slots.past[indices] = length
        self.pending[indices] = [[root] for root in self.slots.root[indices].tolist()]

    def remove(self, slot: int) -> None:
        self.pending[slot] = []

    def learn(self, step: Step) -> None:
        for slot, pending in enumerate(self.pending):
            pending += step.emitted(slot) if pending else []

    def last_cost(self) -> float:
        """Each pass runs the whole frontier, the earlier depths' rows included."""
        rows = max(1, np.count_nonzero(self.slots.remaining)) * np.array(self.plan.sizes)
        return float(self._roofline(self.workspace.captured).cost(rows[: self.depth]).sum())

    def propose(self, nodes: int, price: float) -> Trees | None:
        target, draft_slots = self.target, self.draft_slots
        if target is None:
            return None
        # The draft's first pass also reads the tokens that the last step emitted. A recurrent model
        # reads them before the draft instead, because a draft may be repeated and a recurrent state
        # must advance only once.
        self.max_pending = 1 if target.recurrent else 2 + self.plan.depth
        needed = self.max_pending if self.workspace.captured else 0
        for slot, (pending, past) in enumerate(
            zip(self.pending, draft_slots.past.tolist(), strict=True)
        ):
            fits = past + len(pending) + needed <= target.limit
            self.pending[slot] = [min(each, target.vocabulary - 1) for each in pending] * fits
        if not any(self.pending):
            return None
        if max(map(len, self.pending)) > self.max_pending:
            feed_chains(target, draft_slots, [each[:-1] for each in self.pending])
            self.pending = [each[-1:] for each in self.pending]
        found = super().propose(nodes, price)
        assert found is not None
        counts = np.array([len(each) for each in self.pending])
        parents = np.where(counts[:, None] > 0, found.parents, np.arange(found.parents.shape[1]))
        draft_slots.past += (counts - 1).clip(0)
        self.pending = [each[-1:] for each in self.pending]
        return found._replace(parents=parents)

    def prepare(self, nodes: int, price: float) -> Hashable:
        target, draft_slots, captured = self.target, self.draft_slots, self.workspace.captured
        assert target is not None
        counts = np.array([len(each) for each in self.pending])
        live, furthest = counts > 0, int((draft_slots.past + counts)[counts > 0].max())
        free = target.limit + 1 - furthest  # the positions left, from the furthest root on
        self.depth = min(nodes, sum(size <= free for size in self.plan.sizes))
        self.width = self.max_pending if captured else int(counts.max())
        packs = target.packs and not captured
        self.rows, self.live = int(counts.sum()) * packs, int(live.sum()) * packs
        chains = np.zeros((len(draft_slots), 1 + self.max_pending), np.int64)
        for line, pending in zip(chains, self.pending, strict=True):
            line[: 1 + len(pending)] = len(pending), *pending
        self.chains = self.workspace.upload("draft's text", chains)
        draft_slots.remaining[:] = live * (self.max_pending + self.plan.depth)
        draft_slots.upload()
        # Reserve the cache once for all of the draft's passes. The span runs from the end of the
        # shortest text to the last row of the deepest frontier.
        reach = max(self.width, int(counts.max()) - 1 + self.plan.sizes[self.depth - 1])
        return self.depth, target.reserve(
            draft_slots.past, live, min(reach, target.limit - int(draft_slots.past[live].max()))
        )

    def draft(self, state: State, out: Tree) -> Tensor:
        return grow(state.root, self._logits_after, self.plan, self.depth, out)

    def _logits_after(self, frontier: Frontier) -> Tensor:
        """Returns the logits after the frontier's last rows. Depth 0 reads the pending text."""
        counts, text = self.chains[:, 0], self.chains[:, 1 : 1 + self.width]
        ahead = (counts - 1).clamp_(min=0)
        if frontier.depth:
            rows = self.live * frontier.tokens.shape[1]
            return self._run(frontier.tokens, frontier.parents, ahead, rows)[:, -frontier.width :]
        logits = self._run(text, chain_parents(counts, self.width), 0, self.rows)
        return logits.take_along_dim(ahead.to(logits.device)[:, None, None], 1)

    def _run(self, tokens: Tensor, parents: Tensor, ahead: Tensor | int, rows: int) -> Tensor:
        """Runs a tree whose root is `ahead` places after the cached tokens, and returns its logits.

        `rows` is the number of packed rows, or 0 to run the whole width for every slot.
        """
        assert self.target is not None
        state = replace(self.draft_slots.state, past=self.draft_slots.state.past + ahead)
        # `self.target` is the draft model here, and its vocabulary may be smaller than the main
        # model's.
        tree = Tree(tokens.clamp(0, self.target.vocabulary - 1), parents)
        return self.target.verify(tree, state, rows or tokens.numel()).logits


class _ModelDrafting:
    """Adapts `ModelDrafts` with a single slot to the `Drafting` protocol."""

    @torch.no_grad()
    def __init__(self, drafter: ModelDrafter, prompt: list[int]) -> None:
        self.slots, text = (
            Slots(Workspace(HOST), 1),
            torch.tensor([prompt[:-1]], device=HOST).long(),
        )
        self.slots.root[0], self.slots.remaining[0] = prompt[-1], 1
        self.drafts = ModelDrafts(drafter, self.slots)
        self.drafts.add(
            slice(1), [], Prefill(text, None, Output(text), len(prompt) - 1, self.slots.position)
        )

    @torch.no_grad()
    def propose(self, nodes: int) -> Draft:
        found = (self.drafts.propose(nodes, 0) if nodes else None) or Trees.roots(1, 1)
        size = int(Tree(found.tokens, found.parents).sizes[0])
        tokens = np.append(self.slots.root, found.tokens[0, 1:size])
        logprobs = found.logprobs[0, :size].clip(max=0).astype(float)
        return Draft(tokens, found.parents[0, :size], logprobs)

    def update(self, tree: Tree, accepted: Accepted, logits: Any) -> None:
        if tokens := accepted.tolist():
            self.slots.root[0] = tokens[-1]
            self.drafts.pending[0] += tokens if self.drafts.pending[0] else []
