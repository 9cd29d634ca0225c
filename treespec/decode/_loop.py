"""The decode loop: the host's work between steps."""

from collections.abc import Callable
from itertools import repeat

import numpy as np
import torch

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._acceptance import acceptance_for
from treespec.decode._chains import feed_chains
from treespec.decode._devices import wait_for
from treespec.decode._drafts import BatchDrafts, drafts_for, is_batch_drafter
from treespec.decode._graphs import Graphs
from treespec.decode._offers import Offers
from treespec.decode._protocols import BatchDrafter, Output, State, Target
from treespec.decode._sizing import WIDEST, AdaptiveSize, Batching, FixedSize, Integers, Size
from treespec.decode._stats import Stopwatch
from treespec.decode._step import Result, Shape, Step, advance
from treespec.decode._texts import Texts
from treespec.drafters._protocol import Drafter

CATCH_UP_ROWS = 64
NEVER = 2**62
Agree = Callable[..., list[float]]  # the greatest of each value over a model's ranks


class Loop:
    def __init__(
        self,
        target: Target,
        state: State,
        drafter: Drafter | BatchDrafter,
        texts: Texts,
        sizing: FixedSize,
        *,
        captured: bool,
        on_graph_failure: Callable[[str], None],
        agree: Agree,
        watch: Stopwatch,
    ) -> None:
        """`state` is that of the prompts' last tokens."""
        self.target, self.state, self.texts, self.sizing = target, state, texts, sizing
        self.agree, self.watch, self.stats = agree, watch, watch.stats
        self.prefilled = int(state.past[0]) + 1
        self.lengths = [self.prefilled] * len(state.root)  # cached tokens, as of the last commit
        self.live, self.pause = texts.live(), NEVER
        self.lone_steps, self.nans = 0, 0  # steps still to take without drafts; passes with a NaN
        self.acceptance = acceptance_for(texts, state)
        in_step = drafter if is_batch_drafter(drafter) else None
        self.step = Step(target, in_step, self.acceptance, state, max(WIDEST, 1 + sizing.nodes))
        self.graphs = Graphs(self.step, captured, on_graph_failure)
        self.drafts = drafts_for(drafter, self.step, self.graphs, texts)
        self.offers = Offers(self.step, texts)

    def start(self, prompts: torch.Tensor, output: Output, keeps_drafter: bool) -> None:
        """Takes each request's first token from the prefill's `output`.

        A drafter that is kept for another turn reads the prompts even if no step follows.
        """
        lone = Tree.empty(1, batch=len(prompts), like=self.state.root)
        accepted = self.step.accept(lone, output).accepted
        advance(self.state, accepted)
        self._emit(accepted)
        self._finish_pass(0, 0)
        if keeps_drafter or self.texts.unfinished():
            self.drafts.start(prompts, output, self.state)
        self.watch.lap("draft")

    def run(self, tokens: int) -> None:
        """To the end, or until that many more tokens are cached. That needs one group."""
        self.pause = min(NEVER, self.lengths[0] + tokens)
        while self.texts.unfinished() and self.lengths[0] < self.pause:
            self._take_step()

    def switch(self, target: Target, sizing: FixedSize) -> None:
        """Goes on with another target, which holds the same text."""
        self.target = self.step.target = target
        self.sizing = sizing
        self.graphs.clear()
        self._update_state()

    def catch_up(self) -> None:
        """Caches what plain decoding would have: all new tokens but the last, padding included."""
        texts, lengths = self.texts.padded(), self.lengths
        goal = self.prefilled + len(texts[0]) - 1
        lengths[:] = self.target.rewind([min(length, goal) for length in lengths])
        self._update_state()
        while behind := [at for at, length in enumerate(lengths) if length < goal]:
            width = min(CATCH_UP_ROWS, self.target.room(lengths, behind))
            places = zip(texts, lengths, self.target.reach(lengths) or repeat(width), strict=False)
            chains = [
                text[length - self.prefilled : -1][: min(width, reach)]
                for text, length, reach in places
            ]
            feed_chains(self.target, self.state, lengths, chains)
        self.watch.lap("verify")

    def _take_step(self) -> None:
        watch, live = self.watch, self.live
        room, limit = self.target.room(self.lengths, live), self._reach_limit()
        nodes = self.sizing.budget() if room > 1 and not self.lone_steps else 0
        drafted_before, self.lone_steps = self.stats.draft_seconds, max(0, self.lone_steps - 1)
        self.drafts.prepare(nodes, self.sizing.drafting_cost)
        unseen = nodes > 0 and limit is None and self._drafts_stay_on_device()
        candidates = self.drafts.propose(nodes) if nodes and not unseen else None
        steady = candidates is None or self.graphs.was_steady
        watch.lap("draft")

        reach = np.minimum(self.texts.remaining(), NEVER if limit is None else limit)
        offer = self.offers.make(candidates, nodes, room, reach)
        batching = Batching(self.target.packs, self.texts.in_lockstep, self.graphs.enabled)
        size = self.sizing.choose(offer, batching)
        if self.target.reserve(self.lengths, live, size.width):
            self.graphs.clear()
        before = list(map(len, self.texts.by_request))
        result, verifying = self._run(size, unseen)

        accepted = self._emit(result.accepted)
        emitted = [text[at:] for text, at in zip(self.texts.by_request, before, strict=True)]
        if not any(emitted):  # A draft gave NaN. If that goes on, drafting is tried ever less.
            self.target.discard(self.lengths)
            self.lone_steps, self.nans = 2**self.nans, self.nans + 1
        self.offers.record(emitted)
        watch.lap("bookkeeping")
        self.drafts.learn(result, accepted, emitted)
        watch.lap("draft")

        self.stats.rows += size.rows
        verifying, drafting = self._finish_pass(
            verifying, self.stats.draft_seconds - drafted_before
        )
        steady &= self.graphs.was_steady
        gain = sum(map(len, emitted)) / len(live)
        self.sizing.record(size, gain, verifying if steady else None, drafting)
        watch.lap("bookkeeping")

    def _reach_limit(self) -> Integers | None:
        """The longest path for each request, if more than its own end bounds it."""
        reach = self.target.reach(self.lengths)
        if reach is None and self.pause == NEVER:
            return None
        return np.asarray(np.minimum(self.pause - np.array(self.lengths), reach or NEVER))

    def _drafts_stay_on_device(self) -> bool:
        """With no size to choose, a graph can hold the drafting too."""
        fixed = not isinstance(self.sizing, AdaptiveSize)
        return fixed and isinstance(self.drafts, BatchDrafts) and self._is_one_graph()

    def _is_one_graph(self) -> bool:
        return self.graphs.enabled and self.acceptance.in_graph

    def _run(self, size: Size, proposes: bool) -> tuple[Result, float]:
        """Takes the step, and returns also the target's seconds."""
        step, watch, shape = self.step, self.watch, Shape(size.width, size.rows, proposes)
        step.budget.copy_(torch.from_numpy(size.budget))
        watch.lap("bookkeeping")
        if self._is_one_graph():
            result = self.graphs.whole_step(shape)
            wait_for(self.state.root.device)
            return result, watch.lap("verify")
        tree, output = self.graphs.verify(shape)
        wait_for(output._logits.device)
        verifying = watch.lap("verify")
        result = step.accept(tree, output)
        watch.lap("choose")
        step.commit(result)
        watch.lap("bookkeeping" if step.drafter is None else "draft")
        return result, verifying

    def _emit(self, accepted: Accepted) -> Accepted:
        """Adds a step's tokens to the texts. Returns its paths on the host."""
        accepted, texts = accepted.to(np.empty(0)), self.texts
        self.acceptance.emit(accepted)
        self.lengths[:] = [self.prefilled + len(text) - 1 for text in texts.by_request]
        if (live := texts.live()) != self.live:
            self.live = live
            self._update_state()
        return accepted

    def _update_state(self) -> None:
        """Tells the device who has stopped. At a stop string, it has even gone too far."""
        state = self.state
        lengths, remaining = state.past.new_tensor([self.lengths, self.texts.remaining()])
        state.position.add_(lengths - state.past)
        state.past.copy_(lengths)
        state.remaining.copy_(remaining)

    def _finish_pass(self, verifying: float, drafting: float) -> list[float]:
        """Returns the verify and draft seconds, agreed across ranks."""
        self.stats.passes += 1
        for group in self.texts.groups:
            self.stats.tokens += group.tokens
            self.stats.drafted += group.drafted
            group.tokens = group.drafted = 0
        prompt = self.texts.groups[0].input_ids
        late = any(deadline(prompt, None).any() for deadline in self.texts.rules.deadlines)
        late_anywhere, *seconds = self.agree(late, verifying, drafting)
        if late_anywhere:
            self.texts.cut_short()
        self.watch.lap("bookkeeping")
        self.texts.stream()
        self.watch.lap(None)
        return seconds
