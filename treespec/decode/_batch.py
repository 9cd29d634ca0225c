"""The decode loop. It steps the requests in the slots, which join and leave between steps."""

from collections.abc import Callable

import numpy as np

from treespec.cpu._sharing import SHARING
from treespec.decode._candidates import Candidates
from treespec.decode._drafts import Drafts, Verified, width_for
from treespec.decode._known_text import add_known_text
from treespec.decode._planner import Plan, Planner
from treespec.decode._protocols import Prefill, Target
from treespec.decode._request import Request
from treespec.decode._runner import Runner
from treespec.decode._sizing import FixedSize
from treespec.decode._slots import Slots
from treespec.decode._stats import Stopwatch

MakeSizing = Callable[[bool], FixedSize]  # is told whether steps are CUDA graphs
Agree = Callable[..., list[float]]  # returns the maximum of each value over a model's ranks


class Batch:
    def __init__(
        self,
        target: Target,
        slots: Slots,
        drafts: Drafts,
        make_sizing: MakeSizing,
        watch: Stopwatch,
        *,
        closed: bool,
        agree: Agree,
    ) -> None:
        self.target, self.slots, self.drafts = target, slots, drafts
        self._make_sizing, self.sizing = make_sizing, make_sizing(slots.workspace.captured)
        self.watch, self.stats, self.agree = watch, watch.stats, agree
        self.planner = Planner(target, slots, self.sizing, closed=closed)
        self.runner = Runner(target, slots, drafts, watch)
        # How many tokens the target has cached in each slot. This exceeds `slots.past` if a path
        # was accepted past a stop string.
        self.committed = np.zeros(len(slots), np.int64)
        self._draftless_steps = 0  # steps still to take without drafts, after a NaN
        self._nan_streak = 0  # consecutive passes with drafts that gave a NaN

    @property
    def busy(self) -> bool:
        return bool(self.slots.remaining.any())

    def add(self, first: int, requests: list[Request], prefill: Prefill) -> None:
        """Puts requests into the slots from `first` on, and gives each its first token.

        The caches of those slots must already hold the prompts.
        """
        slots, indices = self.slots, slice(first, first + len(requests))
        for slot, request in enumerate(requests, first):
            request.slot, slots.requests[slot] = slot, request
        slots.past[indices] = self.committed[indices] = prefill.length
        slots.position[indices] = prefill.positions
        slots.seed[indices] = [each.sampling.seed for each in requests]
        self.runner.start(requests, prefill)
        slots.root[indices] = [each.tokens[0] if each.tokens else 0 for each in requests]
        slots.position[indices] += 1
        slots.remaining[indices] = [each.takes_rows * (each.limit - 1) for each in requests]
        self.stats.passes += 1
        self.stats.tokens += sum(len(each.tokens) for each in requests)
        self.watch.lap("choose")
        self.drafts.add(indices, requests, prefill)
        self.watch.lap("draft")
        self.release()
        self.runner.regroup()

    def step(self) -> None:
        """Verifies a tree for each request, and appends the accepted tokens to the request."""
        self.watch.restart()
        was_captured = self.slots.workspace.captured
        requests = [each for each in self.slots.running() if each.finish_reason is None]
        lengths = [len(each.tokens) for each in requests]
        room = self.target.room(self.slots.past, self.slots.remaining > 0)
        plan = self.planner.plan(self._propose(requests, room), room)
        self.watch.lap("draft" if plan.drafted else "bookkeeping")
        with SHARING.watching(self.slots.workspace.device):
            verified = self.runner.run(plan.tree, plan.size.rows)

        emitted: list[list[int]] = [[]] * len(self.slots)
        for request, length in zip(requests, lengths, strict=True):
            emitted[request.slot] = request.tokens[length:]
        self._advance(verified)
        self._learn(plan, verified, emitted, was_captured)
        self.release()

    def release(self) -> None:
        """Frees the slots of the requests that have ended."""
        ended = [each for each in self.slots.running() if each.finish_reason]
        for request in ended:
            self.drafts.remove(request.slot)
        if leaving := [each.slot for each in ended if not each.takes_rows]:
            for slot in leaving:
                self.slots.requests[slot], self.slots.remaining[slot] = None, 0
            self.runner.regroup()

    def switch(self, target: Target, make_sizing: MakeSizing) -> None:
        """Continues with another target, whose cache must hold the same text."""
        self.target = self.planner.target = self.runner.target = target
        self._make_sizing = make_sizing
        self.sizing = self.planner.sizing = make_sizing(self.slots.workspace.captured)

    def _propose(self, requests: list[Request], room: int) -> Candidates | None:
        may_draft = room > 1 and self.sizing.nodes > 0 and not self._draftless_steps
        nodes = self.sizing.budget(len(requests)) if may_draft else 0
        self._draftless_steps = max(0, self._draftless_steps - 1)
        candidates = self.drafts.propose(nodes, self.sizing.drafting_cost) if nodes else None
        self._was_steady = candidates is None or self.slots.workspace.graphs.was_steady
        # Predictions and grammars give drafts even while the drafter rests. Their time is booked
        # under "choose", so that it does not count against the drafter.
        if may_draft and (known := [each for each in requests if each.grammar or each.prediction]):
            self.watch.lap("draft")
            candidates = candidates or Candidates.roots(
                len(self.slots), width_for(self.sizing.nodes)
            )
            for request in known:
                add_known_text(candidates, request, self.sizing.nodes)
            self.watch.lap("choose")
        return candidates

    def _advance(self, verified: Verified) -> None:
        self.slots.advance(verified.accepted.tokens, verified.counts)
        self.committed += verified.accepted.counts
        if verified.has_nan:
            # Repeat the step without drafts. The pause in drafting doubles with each NaN in a row.
            self.target.discard(self.slots.past)
            self._draftless_steps, self._nan_streak = 2**self._nan_streak, self._nan_streak + 1
        elif verified.tree.width > 1:
            self._nan_streak = 0

    def _learn(
        self, plan: Plan, verified: Verified, emitted: list[list[int]], was_captured: bool
    ) -> None:
        stats, tokens = self.stats, sum(map(len, emitted))
        stats.passes += 1
        stats.rows += plan.size.rows
        stats.tokens += tokens
        stats.drafted += tokens - sum(map(bool, emitted))
        self.watch.lap("bookkeeping")
        self.drafts.learn(verified._replace(is_resting=self.sizing.resting > 0), emitted)
        self.planner.learn(plan, emitted)
        self.watch.lap("draft")
        verifying, drafting = self.agree(self.watch.step["verify"], self.watch.step["draft"])
        is_steady = self._was_steady and self.slots.workspace.graphs.was_steady
        gain = verified.counts.sum() / max(1, np.count_nonzero(verified.counts))
        if was_captured == self.slots.workspace.captured:
            self.sizing.record(plan.size, float(gain), verifying if is_steady else None, drafting)
        else:  # The graphs have failed, and eager steps have other costs.
            self.switch(self.target, self._make_sizing)
        self.drafts.record_time_share(self.sizing.drafting_share)
        self.watch.lap("bookkeeping")
