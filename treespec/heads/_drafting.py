"""Drafting with a trained head in the decode loop, and keeping the head's KV cache up to date.

That cache is built only from the target's hidden states, each read once. In a CUDA graph a token is
read when it is accepted. Otherwise it waits for the next draft, or until 2,048 rows are queued.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents
from treespec.decode._drafts import DeviceDrafts, real_tokens
from treespec.decode._protocols import Integers, Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._source import Step
from treespec.heads._cache import HeadCache
from treespec.heads._growth import BEAM, Beam, Shaped
from treespec.heads._head import Head, Span
from treespec.heads._memory import Memory
from treespec.planning._account import Account
from treespec.planning._roofline import Roofline
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import MAX_TREE_WIDTH
from treespec.targets._attention import OwnAttention
from treespec.targets._kv import KeyValues
from treespec.targets._pricing import roofline_of
from treespec.targets._shortcuts import Shortcuts

DEPTH = 7  # the depth of a tree grown by score, if the head sets no limit of its own
PROMPT_ROWS = 256  # the most prompt tokens that the head reads in one pass
# the most rows of hidden states that may queue up while the head is not drafting
MAX_UNREAD = 2048
# The most nodes in a tree grown by score. Further nodes would be too unlikely to be worth
# verifying.
MAX_HEAD_NODES = 2047


class _Path(NamedTuple):
    """Consecutive tokens for the head to read into its cache."""

    states: list[Tensor]  # the target's hidden states for those tokens, each [B, N, H]
    tokens: Tensor  # [B, N]: the token that follows each row
    counts: Tensor  # [B]: how many of the rows are real
    root: Tensor  # [B]: the first row's own token
    position: Tensor  # [B]: the first row's position


class _Unread(NamedTuple):
    """One verify step's hidden states and accepted paths, queued for the head to read later."""

    states: tuple[Tensor, ...]  # [rows, H]
    rows: Integers  # [B, N]: each slot's accepted path, as indices into `states`
    tokens: Integers  # [B, N]
    counts: Integers


class HeadDrafts(DeviceDrafts):
    """Drafts with a head for the requests in some slots.

    A slot has as many rows in the head's cache as tokens in the target's cache, less a fixed shift.
    The shift counts the padding, and any text that the head never saw.
    """

    def __init__(
        self,
        head: Head,
        slots: Slots,
        shape: Topology | None,
        target: KeyValues | None,
        account: Account | None = None,
        *,
        projected: bool = False,
    ) -> None:
        """If `projected`, each `Output` holds the head's features in place of hidden states."""
        super().__init__(slots, account, "head")
        shortcuts = Shortcuts(head)
        self.head: Head = shortcuts.for_trees((), attends=head.attention is not OwnAttention)
        self.project = itemgetter(0) if projected else self.head.project
        self.shape, self.depth = shape, head.depth or DEPTH
        self.device, self.kernels = next(head.parameters()).device, shortcuts.operations
        self._rooflines, workspace = cache(partial(_rooflines, head)), self.workspace
        self.context = HeadCache(head, workspace, len(slots), target)
        self.shaped = shape and workspace.keep("shape", lambda: Shaped(shape, workspace.device))
        self.nodes, self.level_cost, self.levels = MAX_TREE_WIDTH - 1, 0.0, 1
        # `_ends` is the length of each slot's target cache, as of the slot's last prefill or step.
        self._shifts, self._ends = np.zeros((2, len(slots)), np.int64)
        # Without CUDA graphs, prompts and steps queue up until the head next drafts, so that a head
        # that is not drafting costs nothing.
        self._unread_prompts: tuple[slice, Prefill, Integers] | None = None  # with their roots
        self._unread: list[_Unread] = []
        self._unread_rows = 0
        # Each slot's root, position and past at the start of the first queued step.
        self._unread_from = np.zeros((3, len(slots)), np.int64)
        self.states: tuple[Tensor, ...] = ()  # the hidden states for the next call of `learn`
        self._has_drafted = False  # in this step
        # The head's best guess at each slot's next token, or -1 for none. Only the `Trial` uses it.
        self._guesses: Integers | None = None

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        self._catch_up()
        if self._guesses is not None:
            self._guesses[indices] = -1
        self._unread_prompts, self._ends[indices] = (
            (indices, prefill, self.slots.root[indices].copy()),
            prefill.length,
        )
        rows = prefill.output.hidden_states[0].shape[:2].numel()
        if self.workspace.captured or rows > MAX_UNREAD:
            self._catch_up()

    def _add_prompts(self, indices: slice, prefill: Prefill, roots: Integers) -> None:
        context, rows, last = self._read_prompts(prefill, roots)
        self.context.load(indices, context.layers(slice(None), int(rows.max())), int(rows.max()))
        self._shifts[indices] = prefill.length - rows
        self.shifts = self.workspace.upload("head's shifts", self._shifts)
        shape = len(self.slots), *last.shape[1:]
        self.last = self.workspace.buffer("head's last", shape, last.dtype, last.device)
        self.last[indices] = last

    def _read_prompts(
        self, prefill: Prefill, roots: Integers
    ) -> tuple[HeadCache, Integers, Tensor]:
        """Reads the prompts into a temporary cache, so that no pass has rows for the other slots.

        Returns that cache, the number of rows that each prompt has in it, and the state that each
        prompt's first draft starts from.
        """
        states, device = prefill.output.hidden_states, self.workspace.device
        root, ends = torch.from_numpy(np.stack([roots, prefill.positions + 1])).to(device)
        batch, length = states[0].shape[:2]
        context, rows = HeadCache(self.head, Workspace(device), batch), np.zeros(batch, np.int64)
        if prefill.memory is not None:
            layers, rows, _ = prefill.memory.up_to(prefill.length - length)
            context.load(slice(None), layers, int(rows.max()))
        context.reserve(rows + length)

        # Move each request's real tokens to the front, so that the cache holds no padding. Where
        # the prompt was given as embeddings it has no tokens, and zeros stand in for them.
        tokens = prefill.tokens.to(device, torch.long)
        tokens = torch.nn.functional.pad(tokens, (length - tokens.shape[1], 0))
        real = real_tokens(tokens, prefill.mask, length).long()
        order, counts = real.argsort(dim=1, descending=True, stable=True), real.sum(1)
        tokens = tokens.gather(1, order)
        following = tokens.roll(-1, 1)
        following.scatter_(1, (counts[:, None] - 1).clamp(min=0), root[:, None])
        last = None
        for start in range(0, length, PROMPT_ROWS):
            part, first = slice(start, start + PROMPT_ROWS), ends - counts + start
            sizes = (counts - start).clamp(0, order[:, part].shape[1])
            context.reserve(rows + order[:, part].shape[1])
            context.past.copy_(torch.from_numpy(rows))
            chosen = [_rows_of(each, order[:, part]) for each in states]
            path = _Path(chosen, following[:, part], sizes, tokens[:, start], first)
            last = self._read(context, path, last)
            rows = rows + sizes.cpu().numpy()
        assert last is not None
        return context, rows, last

    def propose(self, nodes: int, price: float) -> Trees:
        found = super().propose(nodes if self.shape else min(nodes, MAX_HEAD_NODES), price)
        assert found is not None
        self._has_drafted = True
        if self.head.trial.is_running:
            is_child = found.parents[:, 1:] == 0
            best = np.where(is_child, found.logprobs[:, 1:], -np.inf).argmax(1)
            self._guesses = found.tokens[np.arange(len(best)), 1 + best]
        return found

    def prepare(self, nodes: int, price: float) -> Hashable:
        # The 1 counts the commit's forward pass.
        self.nodes, self.level_cost = nodes, price / (1 + self.levels)
        if self.workspace.captured:  # A graph drafts every level, since it cannot stop early.
            self.levels = min(nodes, self.depth)
        self._catch_up()
        self._make_room(1 + nodes)
        return nodes

    def last_cost(self) -> float:
        own, borrowed = self._rooflines(self.workspace.captured)
        rows = max(1, int(np.count_nonzero(self.slots.remaining)))
        passes = self.head.passes(self.levels)  # and one more, to read the accepted path
        return (1 + passes) * float(own.cost(rows)) + passes * float(borrowed.cost(rows))

    def reserve(self, width: int) -> None:
        if self.workspace.captured:
            self._make_room(width)

    def _make_room(self, width: int) -> None:
        """Grows the head's cache so that it can commit `width` rows, or hold a draft."""
        branches = BEAM * self.depth if self.shape is None else self.shape.width
        rows = (self.slots.past - self._shifts).clip(0)
        self.context.reserve(rows + max(width, MAX_TREE_WIDTH, branches, self.head.scratch))

    def draft(self, state: State, out: Tree) -> Tensor:
        self.context.past.copy_(self._rows_cached(state))
        with self.context.narrowed(self.slots.remaining > 0) as live:
            if live is None:
                return self._draft(self.last, state, out)
            trees = Tree.empty(out.width, batch=len(live.slots), like=state.root)
            state = state._of(live.slots)
            logprobs = self._draft(self.last[live.slots], state, trees)
        out.assign(trees.tokens[live.places], trees.parents[live.places])
        return logprobs[live.places]

    def _draft(self, last: Tensor, state: State, out: Tree) -> Tensor:
        cost = None if self.workspace.captured else self.level_cost
        beam = Beam(self.nodes, self.depth, state.remaining > 0, cost)
        state = replace(state, root=self._embeddable(state.root))
        with self.kernels():
            logprobs = self.head.propose(last, state, self.context, self.shaped or beam, out)
        if cost is not None:
            self.levels = beam.levels
        return logprobs

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        if not self.workspace.captured:
            self.states = output._hidden_states
            return
        states = [_rows_of(each, accepted.rows.clamp(min=0)) for each in output.hidden_states]
        self.context.past.copy_(self._rows_cached(state))
        path = _Path(states, accepted.tokens, accepted.counts, state.root, state.position)
        self.last.copy_(self._read(self.context, path, self.last))

    def _queue_step(self, step: Step) -> None:
        """Queues a verified step for `_catch_up` to read."""
        slots, accepted, counts = self.slots, step.accepted, step.counts.copy()
        if not self._unread:
            roots = step.tree.tokens[:, 0]
            self._unread_from[:] = roots, slots.position - counts, slots.past - counts
        rows = step.starts[:, None] + accepted.rows
        self._unread.append(_Unread(self.states, rows, accepted.tokens.copy(), counts))
        self._unread_rows += len(self.states[0])
        if self._unread_rows > MAX_UNREAD:
            self._catch_up()

    def _catch_up(self) -> None:
        """Reads the queued prompts, and then the queued steps, into the head's cache."""
        if self._unread_prompts is not None:
            prompts, self._unread_prompts = self._unread_prompts, None
            self._add_prompts(*prompts)
        if not self._unread:
            return
        steps, self._unread, self._unread_rows = self._unread, [], 0
        firsts = np.cumsum([0] + [len(each.states[0]) for each in steps])
        rows = np.hstack([each.rows + first for each, first in zip(steps, firsts, strict=False)])
        real = np.hstack([np.arange(each.rows.shape[1]) < each.counts[:, None] for each in steps])
        tokens, counts = np.hstack([each.tokens for each in steps]), real.sum(1)
        # Move each slot's real rows to the front, in their order.
        order = np.argsort(~real, 1, "stable")[:, : max(1, counts.max())]
        rows, tokens = (np.take_along_axis(each * real, order, 1) for each in (rows, tokens))
        root, position, past = self._unread_from
        past = (past - self._shifts).clip(0)
        self.context.reserve(past + order.shape[1])
        self.context.past.copy_(torch.from_numpy(past))
        layers = (torch.cat(each) for each in zip(*(s.states for s in steps), strict=True))
        with self.context.narrowed(counts > 0) as live:
            kept, slots = (slice(None),) * 2 if live is None else (counts > 0, live.slots)
            states = [each[torch.from_numpy(rows[kept]).to(each.device)] for each in layers]
            given = (
                torch.tensor(each[kept], device=self.workspace.device)
                for each in (tokens, counts, root, position)
            )
            self.last[slots] = self._read(self.context, _Path(states, *given), self.last[slots])

    def learn(self, step: Step) -> None:
        if not self.workspace.captured:
            self._queue_step(step)
        np.copyto(self._ends, self.slots.past, where=step.counts > 0)
        has_drafted, self._has_drafted = self._has_drafted, False
        # A call with nodes=0 verifies no drafts, and so does not start the trial.
        is_wanted = self._guesses is not None or step.tree.width > 1
        if not (is_wanted and self.head.trial.is_running):
            return
        if self._guesses is None:
            self._guesses = np.full(len(self.slots), -1)
        # Count only one guess a step, because a batch's requests may all have the same text.
        for slot in np.flatnonzero((step.counts > 0) & (self._guesses >= 0))[:1]:
            choice = int(step.logits[int(step.starts[slot])].argmax())
            self.head.trial.record(choice == self._guesses[slot])
        self._guesses[:] = -1
        if not has_drafted and self.slots.remaining.any():
            # The loop soon stops drafting with a head that never guesses right, so the trial makes
            # a draft of its own. That draft must leave no trace: it could change the width of later
            # trees, which can change the rounding and so the text.
            levels = self.levels
            self.propose(self.nodes, math.inf)
            self.levels, self._has_drafted = levels, False

    def _embeddable(self, tokens: Tensor) -> Tensor:
        """Clamps tokens to the head's vocabulary, which may lack an image's placeholder."""
        return tokens.clamp(0, self.head.vocabulary - 1)

    def _rows_cached(self, state: State) -> Tensor:
        return (state.past - self.shifts).clamp_(min=0)

    def _read(self, context: HeadCache, path: _Path, earlier: Tensor | None) -> Tensor:
        """Caches the path's real rows. Returns the state that each slot's next draft starts from.

        A slot with no real rows keeps its state from `earlier`.
        """
        width, counts, device = path.tokens.shape[1], path.counts, self.device
        positions = path.position[:, None] + torch.arange(width, device=counts.device)
        chain = Tree(following := self._embeddable(path.tokens), chain_parents(counts, width))
        first, following = self._embeddable(path.root).to(device), following.to(device)
        with self.kernels():
            features = self.project([each.to(device) for each in path.states])
            hidden = self.head.read(
                Span(features, first, following, positions.to(device), chain), context
            )
        counts = counts.to(device)[:, None, None]
        last = hidden.take_along_dim((counts - 1).clamp(min=0), 1)
        return last if earlier is None else last.where(counts > 0, earlier)

    def memory(self, indices: slice) -> Memory:
        self._catch_up()
        rows = (self._ends - self._shifts)[indices]
        layers = [(k.clone(), v.clone()) for k, v in self.context.layers(indices, int(rows.max()))]
        return Memory(layers, rows, self._ends[indices].copy())


def _rooflines(head: Head, captured: bool) -> tuple[Roofline, Roofline]:
    """Prices a pass through the head's own modules, and through what it borrows."""
    weight = next(head.parameters())
    where = head.config, weight.device, weight.dtype, captured
    layers = len(head.windows) or head.config.num_hidden_layers
    return roofline_of([head], layers, *where), roofline_of(head.borrowed_unembedding(), 0, *where)


def _rows_of(states: Tensor, rows: Tensor) -> Tensor:
    return states.take_along_dim(rows.to(states.device)[..., None], 1)
