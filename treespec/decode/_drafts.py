"""`Drafts`, the loop's interface to drafters, with adapters for `Drafter` and `BatchDrafter`."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._choices import MAX_PATHS
from treespec.core._prune import prune
from treespec.core._tree import Tree
from treespec.decode import _devices
from treespec.decode._candidates import Candidates
from treespec.decode._protocols import BatchDrafter, Integers, Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._sizing import MAX_TREE_WIDTH
from treespec.decode._slots import Slots
from treespec.drafters import _request as lookup
from treespec.drafters._drafters import Merged
from treespec.drafters._protocol import Drafter


class Verified(NamedTuple):
    """The result of a step. Everything but `logits` is on the host."""

    tree: Tree
    accepted: Accepted
    counts: Integers  # [B]: how many of each path's tokens were emitted
    logits: Tensor  # [rows, V]
    starts: Integers  # [B]: each slot's first row in `logits`
    top: list[np.ndarray]  # each row's top logits and their tokens; empty if not computed
    has_nan: bool  # If so, nothing was accepted.
    is_resting: bool = False  # Drafting is paused as unprofitable, so `learn` should be cheap.


class Drafts:
    """A drafter's state and work for the requests in one batch's slots."""

    reads_logits = False  # whether it learns from `Verified.top`
    is_idempotent = True  # whether `commit` may be repeated

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        """Called when those slots get new requests, which already have their first tokens."""

    def remove(self, slot: int) -> None:
        """Called when the slot's request has ended."""

    def propose(self, nodes: int, cost: float) -> Candidates:
        """Returns a tree of candidates for each slot. A step may skip this call.

        `nodes` is each request's budget. `cost` is the time of the last draft, expressed as the
        tokens that decoding would have emitted in that time.
        """
        raise NotImplementedError

    def reserve(self, width: int) -> None:
        """Makes room to commit trees of that width, outside any graph."""

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        """Updates the drafter on the device, inside the step's graph and before `state`
        advances.
        """

    def learn(self, verified: Verified, emitted: list[list[int]]) -> None:
        """Updates the drafter on the host, after the slots have advanced."""

    def record_time_share(self, share: float) -> None:
        """Reports drafting's share of the last step's time. `share` is 0 if the width is fixed."""

    def last_cost(self) -> float:
        """Returns the `Roofline.cost` of the drafter's passes in the last step that drafted.

        `UntimedSize` takes this as the cost of drafting, since it must not depend on a clock.
        """
        return 0

    def memory(self, indices: slice) -> Any:
        """Returns the drafter's cache for the slots `indices`, for reuse as a later
        `Prefill.memory`.
        """


class DraftsMaker:
    """One of treespec's own drafters, which makes its `Drafts` itself and needs no adapter."""

    layers: tuple[int, ...]  # as `BatchDrafter.layers`

    def drafts(self, slots: Slots) -> Drafts:
        raise NotImplementedError


class DeviceDrafts(Drafts):
    """Drafts for all slots at once, on the device."""

    def __init__(self, slots: Slots) -> None:
        self.slots, self.workspace = slots, slots.workspace

    def add_later(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        """As `add`, but the drafter may put the work off until its next draft."""
        self.add(indices, requests, prefill)

    def prepare(self, nodes: int, cost: float) -> Hashable:
        """Does the host's part of a draft.

        Returns the Python values that `draft` depends on, which become part of its graph's key.
        """

    def draft(self, state: State, out: Tree) -> Tensor:
        """As `BatchDrafter.propose`."""
        raise NotImplementedError

    def propose(self, nodes: int, cost: float) -> Candidates:
        variant, state, width = self.prepare(nodes, cost), self.slots.upload(), width_for(nodes)
        out = self.workspace.keep(
            ("candidates", width), lambda: Tree.empty(width, batch=len(self.slots), like=state.root)
        )

        def draft() -> list[Tensor]:
            logprobs = self.draft(state, out)
            return [out.tokens, out.parents, logprobs.float()]

        found = self.workspace.graphs.run(
            ("propose", width, variant), draft, lambda outputs: outputs[:2]
        )
        tokens, parents, logprobs = _devices.download(*found)
        # A tree holds only 32-bit tokens. Any other value becomes 2**32 - 1, which is in no
        # vocabulary, so the planner drops its row.
        tokens = np.where(tokens >> 32 == 0, tokens, 2**32 - 1)
        return Candidates(tokens, parents.copy(), logprobs.clip(max=0), np.zeros_like(tokens, "u1"))


def width_for(nodes: int) -> int:
    return max(MAX_TREE_WIDTH, 1 + nodes)


def is_batch_drafter(drafter: object) -> TypeGuard[BatchDrafter]:
    """An object with a `start` method counts as a `Drafter`, whatever other methods it has."""
    methods = (getattr(drafter, name, None) for name in ("prefill", "propose", "commit"))
    return not hasattr(drafter, "start") and all(map(callable, methods))


def real_tokens(tokens: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Returns ``[B, length]`` booleans: which of the prompts' last cache slots are not padding."""
    if mask is None:
        return tokens.new_ones(len(tokens), length, dtype=torch.bool)
    real = mask.to(tokens.device) != 0
    return torch.nn.functional.pad(real, (length - mask.shape[1], 0), value=True)


class BatchDrafts(DeviceDrafts):
    """The adapter for a `BatchDrafter`. All slots must be filled at once."""

    is_idempotent = False

    def __init__(self, drafter: BatchDrafter, slots: Slots) -> None:
        super().__init__(slots)
        self.drafter = drafter

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        device = self.workspace.device
        mask = None if prefill.mask is None else prefill.mask.to(device)
        self.state = replace(self.slots.upload(), padding_mask=mask)
        if self.slots.remaining.any():
            self.drafter.prefill(prefill.tokens.to(device), prefill.output, self.state)

    def draft(self, state: State, out: Tree) -> Tensor:
        logprobs = self.drafter.propose(self.state, out=out)
        if not isinstance(logprobs, Tensor) or logprobs.shape != out.tokens.shape:
            raise ValueError(
                f"propose must return a tensor of shape {tuple(out.tokens.shape)}, with each "
                f"row's log-probability, got {getattr(logprobs, 'shape', type(logprobs).__name__)}"
            )
        return logprobs.detach()

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self.drafter.commit(tree, accepted, output, self.state)


class RequestDrafts(Drafts):
    """The adapter for a `Drafter`, which works on the host, one request at a time.

    If the drafter raises an error, only the request that it was working on ends.
    """

    def __init__(
        self, drafter: Drafter, slots: Slots, vocabulary: int, pace: int | None = None
    ) -> None:
        """With `pace`, a `Merged` indexes at most that many tokens of a request's text in a step,
        and drafts for the request only once its whole text is indexed.
        """
        self.drafter, self.slots, self.vocabulary, self.pace = drafter, slots, vocabulary, pace
        self._unindexed: dict[int, tuple[lookup.Request, list[int]]] = {}
        # By slot. One compiled call serves all the built-in drafters' requests, with no Python work
        # for each.
        self._built_in: list[lookup.Request | None] = [None] * len(slots)
        self._others: dict[int, tuple[Request, Any]] = {}
        # The tokens of each step in which drafting rested, which `_built_in` has not yet seen.
        self._unread: list[list[list[int]]] = []

    def _catch_up(self) -> None:
        for emitted in self._unread:
            lookup.extend_all(self._built_in, emitted)
        self._unread.clear()

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        for request in requests:
            if request.finish_reason is None:
                self.start(request)

    def start(self, request: Request) -> None:
        self._catch_up()
        text = request.prompt + request.tokens
        first = text[: self.pace] if type(self.drafter) is Merged else text
        try:
            drafting = self.drafter.start(first)
        except Exception as error:
            request.end("error", error)
            return
        if type(drafting) is not lookup.Request:
            self._others[request.slot] = request, drafting
            return
        self.reads_logits = True
        if rest := text[len(first) :]:
            self._unindexed[request.slot] = drafting, rest
        else:
            self._built_in[request.slot] = drafting

    def remove(self, slot: int) -> None:
        self._built_in[slot] = None
        self._others.pop(slot, None)
        self._unindexed.pop(slot, None)

    def _index_more(self, emitted: list[list[int]]) -> None:
        for slot, (drafting, rest) in list(self._unindexed.items()):
            rest.extend(emitted[slot])
            lookup.extend_all([drafting], [rest[: self.pace]])
            del rest[: self.pace]
            if not rest:
                self._catch_up()
                self._built_in[slot] = self._unindexed.pop(slot)[0]

    def propose(self, nodes: int, cost: float) -> Candidates:
        self._catch_up()
        found = Candidates.roots(len(self.slots), width_for(nodes))
        lookup.propose_all(self._built_in, nodes, found.tokens, found.parents, found.logprobs)
        for at, (request, drafting) in self._others.items():
            try:
                if self.slots.remaining[at] > 1:
                    rows = _read_draft(drafting.propose(nodes), self.vocabulary, width_for(nodes))
                    filled = at, slice(len(rows[0]))
                    found.tokens[filled], found.parents[filled], found.logprobs[filled] = rows
            except Exception as error:
                request.end("error", error)
        return found

    def learn(self, verified: Verified, emitted: list[list[int]]) -> None:
        trees, accepted, counts, logits, starts, top = verified[:6]
        if verified.is_resting:
            self._unread.append(emitted)
        elif self.reads_logits:
            self._catch_up()
            shown: list[Any] = [*top] or [logits]
            lookup.update_all(self._built_in, trees, accepted, counts, starts, *shown)
        self._index_more(emitted)
        for at, (request, drafting) in self._others.items():
            if not emitted[at]:
                continue
            size = int(trees.sizes[at])
            tree = Tree(trees.tokens[at, :size], trees.parents[at, :size])
            path = Accepted(accepted.rows[at, :size], accepted.tokens[at, :size], len(emitted[at]))
            row_logits = logits[starts[at] : starts[at] + size]
            try:  # The drafter may keep the logits, which a graph's replay would overwrite.
                drafting.update(
                    tree, path, row_logits.clone() if self.slots.workspace.captured else row_logits
                )
            except Exception as error:
                request.end("error", error)


def _read_draft(draft: Any, vocabulary: int, width: int) -> tuple[Any, Any, Any]:
    """Returns a draft's tokens, parents and log-probabilities, as a tree of at most `width` rows.

    Siblings with the same token are merged. A row whose token is outside the vocabulary is dropped
    with its descendants.
    """
    given_tokens, given_parents, stated = _draft_fields(draft)
    tokens, parents, logprobs = [0], [0], [0.0]
    children: list[dict[int, int]] = [{}]  # for each row: its children's rows, by token
    rows: list[int | None] = [0]  # for each row of the draft: its new row, or None if dropped
    for index in range(1, len(given_tokens)):
        token, above = given_tokens[index], given_parents[index]
        if not 0 <= above <= index:
            raise ValueError(f"a draft's row {index} needs an earlier parent, got {above}")
        parent = rows[above] if above < index else None
        if parent is None or not 0 <= token < vocabulary:
            rows.append(None)
            continue
        siblings = children[parent]
        if token not in siblings:
            # If the drafter gives no log-probabilities, each child is taken to be half as likely as
            # its previous sibling.
            logprob = -math.log(2) * (1 + len(siblings)) if stated is None else stated[index]
            siblings[token] = len(tokens)
            tokens.append(token)
            parents.append(parent)
            logprobs.append(max(-1e4, min(logprob, 0)) if logprob < math.inf else -1e4)
            children.append({})
        rows.append(siblings[token])
    if len(tokens) <= width:
        return tokens, parents, logprobs
    most = 1 + MAX_PATHS  # the most rows that a tree can have
    tree, kept = prune(Tree(tokens[:most], parents[:most]), logprobs[:most], nodes=width - 1)
    return tree.tokens, tree.parents, np.take(logprobs, kept)


def _draft_fields(draft: Any) -> tuple[list[int], list[int], list[float] | None]:
    if not hasattr(draft, "tokens") or not hasattr(draft, "parents"):
        raise TypeError(f"propose must give a Draft or a Tree, got {type(draft).__name__}")
    given: tuple[Any, ...] = draft.tokens, draft.parents, getattr(draft, "logprobs", None)
    tokens, parents, logprobs = (
        each.tolist() if hasattr(each, "tolist") else each for each in given
    )
    sizes = [len(each) for each in (tokens, parents, logprobs) if each is not None]
    if min(sizes) < max(sizes):
        raise ValueError(f"a draft's fields must have one entry a row, got lengths {sizes}")
    return tokens, parents, logprobs
