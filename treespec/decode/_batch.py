"""The decode loop. It steps the requests in the slots, which join and leave between steps."""

from collections.abc import Callable

import numpy as np

from treespec.cpu._sharing import SHARING
from treespec.decode._devices import HOST
from treespec.decode._drafts import Drafts
from treespec.decode._protocols import Prefill, Target
from treespec.decode._request import Request
from treespec.decode._runner import Runner, Verified
from treespec.decode._slots import Slots
from treespec.decode._stats import Stopwatch
from treespec.drafters._protocol import Drafter
from treespec.drafters._source import Source
from treespec.speculation._sizing import Sizing
from treespec.speculation._speculator import Speculator

MakeSizing = Callable[[bool], Sizing]  # is told whether steps are CUDA graphs
Agree = Callable[..., list[float]]  # returns the maximum of each value over a model's ranks


class Batch:
    def __init__(
        self,
        target: Target,
        slots: Slots,
        drafter: Drafter | None,
        drafts: Drafts,
        others: list[Source],
        make_sizing: MakeSizing,
        watch: Stopwatch,
        agree: Agree | None,
    ) -> None:
        """`drafter` works on the host, and `drafts` on the device. `others` draft after them."""
        self.slots, self.drafts, self.agree = slots, drafts, agree
        self.watch, self.stats = watch, watch.stats
        self.sizing = make_sizing(slots.workspace.captured)
        self.speculator = Speculator._for_loop(
            slots.values,
            drafter,
            [drafts, *others],
            self.sizing,
            slots.fail,
            like=slots.state.root if slots.workspace.device == HOST else None,
        )
        self.runner = Runner(target, slots, self.speculator, drafts, watch)
        self._use(target, make_sizing)
        # How many tokens the target has cached in each slot. This exceeds `slots.past` if a path
        # was accepted past a stop string.
        self.committed = np.zeros(len(slots), np.int64)
        self._draftless_steps = 0  # steps still to take without drafts, after a NaN
        self._nan_streak = 0  # consecutive passes with drafts that gave a NaN

    @property
    def busy(self) -> bool:
        return self.speculator.busy

    def add(self, first: int, requests: list[Request], prefill: Prefill) -> None:
        """Puts requests into the slots from `first` on, and gives each its first token.

        The caches of those slots must already hold the prompts.
        """
        indices = self._seat(first, requests, prefill)
        self.runner.start(requests, prefill)
        self.stats.passes += 1
        self.stats.tokens += sum(len(each.tokens) for each in requests)
        self.watch.lap("choose")
        self._begin(indices, requests)
        self.drafts.add(indices, requests, prefill)
        self.watch.lap("draft")
        self.release()
        self.runner.regroup()

    def resume(self, request: Request, prefill: Prefill) -> None:
        """Puts a request that has left another batch into the first slot.

        `prefill` has the length and position of all its text but the last token.
        """
        self._begin(self._seat(0, [request], prefill), [request])
        self.runner.regroup()

    def _seat(self, first: int, requests: list[Request], prefill: Prefill) -> slice:
        slots, indices = self.slots, slice(first, first + len(requests))
        slots.put(first, requests)
        slots.past[indices] = self.committed[indices] = prefill.length
        slots.position[indices] = prefill.positions
        slots.seed[indices] = [each.sampling.seed for each in requests]
        self.runner.enrol(requests, prefill.output.logits)
        return indices

    def _begin(self, indices: slice, requests: list[Request]) -> None:
        """Makes each request's last token its root."""
        slots = self.slots
        slots.root[indices] = [each.tokens[-1] if each.tokens else 0 for each in requests]
        slots.position[indices] += 1
        slots.remaining[indices] = [
            each.takes_rows * (each.limit - max(1, len(each.tokens))) for each in requests
        ]
        self.sizing.lockstep = requests[0].group is not None and requests[0].group.in_lockstep
        for each in (each for each in requests if each.finish_reason is None):
            text, known = each.prompt + each.tokens, (each.prediction, each.grammar)
            self.speculator._start(each.slot, text, each.tokens, each.end_tokens, *known)

    def remove(self, request: Request) -> None:
        """Frees the slot of a request that will `resume` elsewhere."""
        self.speculator._stop(request.slot)
        self.slots.free([request])
        self.runner.regroup()

    def step(self) -> None:
        """Verifies a tree for each request, and appends the accepted tokens to the request."""
        slots, target, watch = self.slots, self.target, self.watch
        watch.restart()
        was_captured, live = slots.workspace.captured, slots.remaining > 0
        lengths = [len(each.tokens) for each in slots.running]
        room = target.room(slots.past, live)
        watch.lap("bookkeeping")
        plan = self.speculator._plan(room, target.reach(slots.past), not self._draftless_steps)
        watch.lap("draft")
        with SHARING.watching(slots.workspace.device):
            verified = self.runner.run(*plan, live)
        self._count(plan[2], lengths)
        self._learn(verified, was_captured)
        self.release()

    def release(self) -> None:
        """Frees the slots of the requests that have ended."""
        if not (ended := [each for each in self.slots.running if each.finish_reason]):
            return
        for each in ended:
            pad = (each.group.pad or 0) if each.group and each.takes_rows else None
            self.speculator._stop(each.slot, pad)
        if leaving := [each for each in ended if not each.takes_rows]:
            self.slots.free(leaving)
            self.runner.regroup()

    def switch(self, target: Target, make_sizing: MakeSizing) -> None:
        """Continues with another target, whose cache must hold the same text."""
        lockstep, self.sizing = self.sizing.lockstep, make_sizing(self.slots.workspace.captured)
        self.sizing.lockstep = lockstep
        self._use(target, make_sizing)
        self.runner.regroup()

    def _use(self, target: Target, make_sizing: MakeSizing) -> None:
        self.target = self.runner.target = target
        self._make_sizing = make_sizing
        self.speculator._configure(self.sizing, target.vocabulary, not target.branching)

    def _count(self, rows: int, lengths: list[int]) -> None:
        pairs = zip(self.slots.running, lengths, strict=True)
        stats, gains = self.stats, [len(each.tokens) - length for each, length in pairs]
        stats.passes += 1
        stats.rows += rows
        self.speculator._count_sources(stats.sources)
        stats.tokens += (tokens := sum(gains))
        stats.drafted += tokens - len(gains) + gains.count(0)

    def _learn(self, verified: Verified, was_captured: bool) -> None:
        accepted, counts, logits, top, has_nan = verified
        workspace, watch = self.slots.workspace, self.watch
        self.committed += accepted.counts
        self._draftless_steps -= self._draftless_steps > 0
        if has_nan:
            # Repeat the step without drafts. The pause in drafting doubles with each NaN in a row.
            self.target.discard(self.slots.past)
            self._draftless_steps, self._nan_streak = 2**self._nan_streak, self._nan_streak + 1
        elif accepted.width > 1:
            self._nan_streak = 0
        if was_captured and self.speculator._has_draftings:
            logits = logits.clone()  # A user's drafter may keep them, and a replay overwrites them.
        watch.lap("bookkeeping")
        self.speculator._learn(accepted, counts, logits, *top)
        watch.lap("draft")
        if was_captured == workspace.captured:
            self.speculator._settle(watch.verifying if self.runner.was_steady else -1, self.agree)
        else:  # The graphs have failed, and eager steps have other costs.
            self.switch(self.target, self._make_sizing)
        watch.lap("bookkeeping")
