"""One call: the prefill of a batch of prompts, and the decoding of its requests."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from treespec.decode._batch import Batch
from treespec.decode._card_memory import with_room
from treespec.decode._chains import feed_chains
from treespec.decode._drafts import DraftsMaker, is_batch_drafter
from treespec.decode._graphs import warn_without_graphs
from treespec.decode._protocols import UNBOUNDED, Output, Prefill, Target
from treespec.decode._request import Request
from treespec.decode._slots import Slots
from treespec.decode._stats import Stopwatch
from treespec.drafters._drafters import SuffixLookup
from treespec.generation._options import Options
from treespec.generation._parts import (
    drafters_for,
    eager_workspace,
    is_timed,
    self_drafts_for,
    sizing_for,
    workspace_for,
)
from treespec.heads._draft_model import ModelDrafter
from treespec.heads._drafter import HeadDrafter
from treespec.heads._memory import recall, remember
from treespec.targets import _transformers
from treespec.targets._attention import TreeAttention
from treespec.targets._chain import ChainTarget
from treespec.targets._models import rope_switches
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of
from treespec.targets._row_inputs import RowInputs, read_row_inputs
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._snapshot import undone_on_error
from treespec.targets.cpu._target import tree_target
from treespec.targets.exactness._method import Method, method_for_model, method_for_step
from treespec.targets.exactness._obstacles import tokens_with_drafts

CATCH_UP_ROWS = 64  # the most tokens that a request caches in one pass of `Call._catch_up`


@dataclass(frozen=True)
class Phase:
    """A run of tokens that are verified by one method. Most calls have a single phase."""

    method: Method
    tokens: int = UNBOUNDED

    @property
    def is_all_trees(self) -> bool:
        return self.method.name == "tree" and self.tokens == UNBOUNDED


class Call:
    def __init__(
        self,
        steps: PlainSteps,
        max_length: int,
        options: Options,
        known: tuple[Method, Shortcuts] | None = None,
    ) -> None:
        """`known` is ``(best, shortcuts)`` from a similar call on the unchanged model."""
        self.steps, self.max_length, self.options = steps, max_length, options
        self.model, self.prompts = steps.model, steps.text
        self.returns_cache = _transformers.is_user_cache(steps.cache) or (
            steps.config.return_dict_in_generate and not steps.uncached
        )
        steps.max_length = max_length
        if options.ranks.groups:  # Every rank must run the same passes, the probe's among them.
            verdict = steps.shortcuts.verdict.on_any_rank(options.ranks.agree)
            steps.shortcuts = Shortcuts(self.model, verdict)
        # What holds for foreign code depends on each call's lengths.
        if known is not None and known[1].verdict.is_stock and steps.shortcuts.verdict.is_stock:
            self.best, steps.shortcuts = known
        else:
            self.best = method_for_model(steps, options.row_hooks)
        if self.best.name == "plain":
            # No drafts will be verified. Drop any head, which would still run the model's layers
            # and fire their hooks.
            self.options = options = replace(options, drafter=SuffixLookup())
        else:
            steps.takes_shortcuts, steps.attends = True, self.best.attention is TreeAttention
            if steps.uncached:
                steps.add_cache()
        self.head = None
        if type(options.drafter) is HeadDrafter:
            options.drafter._follow(self.model)  # An engine's model may change between requests.
            self.head = options.drafter._head
        if is_batch_drafter(options.drafter) or isinstance(options.drafter, DraftsMaker):
            steps.layers = tuple(options.drafter.layers)
        self.watch, options.stats.method, options.stats.reason = Stopwatch(options.stats), "", ""

    def prefill(self, part: range | None = None) -> Output:
        """Reads the prompts, or a `part` of them before which all is cached."""
        steps, may_repeat = self.steps, self.best.name == "tree"

        def read() -> Output:
            is_needed = may_repeat or _transformers.is_user_cache(steps.cache)
            with undone_on_error(steps.cache if is_needed else None):
                return (
                    steps.prefill() if part is None else steps.prefill_part(part.start, part.stop)
                )

        # The caches that take trees can all be restored, so their prefill can be tried again.
        return with_room(read) if may_repeat else read()

    def read_prompts(self) -> tuple[Output, Any]:
        """Runs the prefill. Returns its output and any head's earlier cache, for `end_prefill`."""
        output = self.prefill()
        first = self.steps.cached_length() - self.prompts.shape[1]
        return output, self.head and recall(self.steps.cache, self.head, self.prompts, first)

    def end_prefill(self, output: Output, memory: Any) -> None:
        steps, self.phase = self.steps, self._next_phase()
        positions, self.length = steps.last_positions().cpu().numpy(), steps.cached_length()
        self._prefill = [Prefill(self.prompts, steps.mask, output, self.length, positions, memory)]
        self._logits = output.logits[:0].clone()  # Their size and device, for `resume`.
        self.watch.lap("prefill")

    def start(self, batch: Batch, slot: int, requests: list[Request]) -> None:
        """Gives the requests their first tokens, once the slots from `slot` on have their cache."""
        self.watch.lap("prefill")
        batch.watch.restart()  # In an engine it is another call's.
        # The prefill is then forgotten, as it may hold hidden states for the whole prompt.
        batch.add(slot, requests, self._prefill.pop())

    def needs_lockstep(self) -> bool:
        """Whether all requests must advance by the same number of tokens in each step.

        They must unless every step uses trees. They must also if the prompts lie on both sides of a
        position at which RoPE changes: in plain decoding, the furthest request decides the
        frequencies for the whole batch, even after it has stopped.
        """
        nearest, furthest = (int(each) + 1 for each in torch.aminmax(self.steps.last_positions()))
        straddles = any(nearest < switch <= furthest for _, switch in rope_switches(self.model))
        return straddles or not self.phase.is_all_trees

    def open(
        self, stack: ExitStack, size: int, inputs: RowInputs | None, longest: int, *, closed: bool
    ) -> Batch:
        """Returns a `Batch` of `size` free slots, for requests like this call's.

        Closing `stack` releases the batch's workspace.
        """
        model, options, method = self.model, self.options, self.phase.method
        if inputs is not None and self.phase.is_all_trees:
            setup: Any = inputs.kind and (inputs.kind, size, method.attention, *self.steps.layers)
            workspace = stack.enter_context(workspace_for(self.steps.shortcuts, options, setup))
        else:
            workspace = eager_workspace(model)
            if options.cuda_graph:
                warn_without_graphs(options.stats.reason)
        slots = Slots(workspace, size)
        target = self._target(slots, inputs, self.steps.cached_length(), longest)
        remembers = self.phase.is_all_trees and is_timed(model, options, target)
        drafter, drafts = drafters_for(model, options, slots, target, remembers=remembers)
        is_lasting = self.phase.is_all_trees
        others = self_drafts_for(model, options, drafter, slots, target, is_lasting=is_lasting)
        sizing = partial(sizing_for, model, options, method, target, size, closed)
        agree = options.ranks.agree if options.ranks.groups else None
        return Batch(target, slots, drafter, drafts, others, sizing, self.watch, agree)

    def resume(self, request: Request, cache: Any) -> Generator[None]:
        """As `decode`, for a request that has left a shared batch with its `cache`.

        A head or a draft model has none of its text, so the lookup drafts the rest.
        """
        steps, options = self.steps, self.options
        steps.replace_cache(cache)
        steps.layers, self.head = (), None
        if type(options.drafter) in (HeadDrafter, ModelDrafter):
            options = replace(options, drafter=options.new_lookup(options.shape))
        self.options = replace(options, with_copy=None) if options.with_copy else options
        self._end_phase([request], None)
        return self.decode([request], None)

    def decode(self, requests: list[Request], pad: int | None) -> Generator[None]:
        """Decodes the requests as a closed batch, and yields after each step.

        The caller's cache is left usable, even after an error or an interrupt.
        """
        steps, longest, inputs = self.steps, self.length + requests[0].limit, self._row_inputs()
        with ExitStack() as stack:
            batch = self.open(stack, len(requests), inputs, longest, closed=True)
            if not self._prefill:
                where = steps.cached_length(), steps.last_positions().cpu().numpy()
                batch.resume(requests[0], Prefill(steps.text, None, Output(self._logits), *where))
            yield from self._decode_phase(batch, requests, inputs, pad)
            while batch.busy:
                self._end_phase(requests, pad)
                inputs, method = self._row_inputs(), self.phase.method
                target = self._target(batch.slots, inputs, int(batch.slots.past[0]), longest)
                given = self.model, self.options, method, target, len(requests), True
                batch.switch(target, partial(sizing_for, *given))
                yield from self._decode_phase(batch, requests, inputs, pad)
            if self.returns_cache and self.head is not None and steps.cache is not None:
                texts = torch.cat([self.prompts, self.prompts.new_tensor(padded(requests, pad))], 1)
                first = self.length - self.prompts.shape[1]
                remember(steps.cache, self.head, batch.drafts.memory(slice(None)), texts, first)

    def _end_phase(self, requests: list[Request], pad: int | None) -> None:
        read = self.steps.text.shape[1] - self.prompts.shape[1]
        self.steps.extend(self.prompts.new_tensor(padded(requests, pad))[:, read:-1])
        self.phase = self._next_phase()

    def _decode_phase(
        self, batch: Batch, requests: list[Request], inputs: RowInputs | None, pad: int | None
    ) -> Iterator[None]:
        target, past, is_caught_up = batch.target, batch.slots.past, False
        length = self.length if self._prefill else int(past[0])
        gives_cache_back = self.returns_cache or not self.phase.is_all_trees
        loan = target.admit(slice(None), self.steps.cache, length, inputs)
        target.shared_start = length if gives_cache_back else None
        past[:], batch.committed[:] = length, length
        batch.speculator._pause = pause = min(UNBOUNDED, length + self.phase.tokens)
        try:
            loan.take()
            if self._prefill:
                self.start(batch, 0, requests)
                yield
                batch.release()
            while batch.busy and past[0] < pause:
                batch.step()
                yield
                batch.release()  # The caller may have ended requests during the yield.
            if self.returns_cache or batch.busy:
                self._catch_up(batch, loan, padded(requests, pad))
                is_caught_up = True
            if gives_cache_back:
                loan.give_back(int(past.min()), is_caught_up=is_caught_up)
        except BaseException:
            # A `finally` would not do: if Ctrl-C interrupts `give_back` above, it must run again.
            if gives_cache_back:
                loan.give_back(int(past.min()), is_caught_up=is_caught_up)
            raise

    def _catch_up(self, batch: Batch, loan: Any, texts: list[list[int]]) -> None:
        """Makes the cache match plain decoding's: all new tokens but the last, with padding."""
        self.watch.restart()
        target, slots, goal = batch.target, batch.slots, self.length + len(texts[0]) - 1
        wanted, positions = np.minimum(slots.past, goal), slots.position.copy()
        slots.past[:] = loan.rewind(batch.committed, wanted)
        while (behind := slots.past < goal).any():
            width, reach = (
                min(CATCH_UP_ROWS, target.room(slots.past, behind)),
                target.reach(slots.past),
            )
            counts = np.minimum(
                goal - slots.past, width if reach is None else reach.clip(max=width)
            )
            places = zip(texts, (slots.past - self.length).tolist(), counts.tolist(), strict=True)
            feed_chains(target, slots, [text[at : at + count] for text, at, count in places])
        # Undo what `feed_chains` added to the positions. Only a batch in lockstep decodes further,
        # and none of its requests was behind.
        slots.position[:] = positions
        self.watch.lap("verify")

    def _row_inputs(self) -> RowInputs | None:
        return read_row_inputs(self.steps) if self.phase.method.name == "tree" else None

    def _target(self, slots: Slots, inputs: RowInputs | None, length: int, longest: int) -> Target:
        steps, method = self.steps, self.phase.method
        if method.attention is None or inputs is None:
            return ChainTarget(steps, length, drafts=method.name == "chain")
        return tree_target(
            steps.shortcuts,
            method.attention,
            slots,
            steps.cache,
            inputs,
            layers=steps.layers,
            longest=longest,
        )

    def _next_phase(self) -> Phase:
        steps, stats, record = self.steps, self.options.stats, record_of(self.model)
        phase, reason = Phase(self.best), ""
        if self.best.name != "plain":
            # The last new token is never fed to the model, hence the 1.
            tokens, reason = tokens_with_drafts(
                steps, max(0, self.max_length - steps.text.shape[1] - 1)
            )
            if steps.uncached and reason:
                phase = Phase(Method("plain", f"use_cache=False, and {reason}"))
            elif tokens:
                method = method_for_step(steps, self.best)
                phase = Phase(method, UNBOUNDED if method.name == "plain" else tokens)
            else:
                phase = Phase(Method("plain", reason), 1)
        if phase.tokens == UNBOUNDED and phase.method.name == "plain":
            if steps.uncached and not _transformers.is_user_cache(steps.cache):
                steps.drop_cache()
            message = f"treespec decodes {type(self.model).__name__} without drafts, as "
            if phase.method.reason not in record.warned:
                record.warned.add(phase.method.reason)
                warnings.warn(message + phase.method.reason, RuntimeWarning, stacklevel=2)
        if stats.method in ("", "plain"):
            stats.method = phase.method.name
        stats.reason = phase.method.reason or reason or stats.reason
        return phase


def columns(requests: list[Request]) -> int:
    """Returns how many columns of new tokens are complete. A finished request counts as padded."""
    running = [len(each.tokens) for each in requests if each.finish_reason is None]
    return min(running) if running else max(len(each.tokens) for each in requests)


def padded(requests: list[Request], pad: int | None) -> list[list[Any]]:
    """Returns the requests' new tokens, padded like the rows of plain decoding's output."""
    length = columns(requests)
    return [each.tokens + [pad] * (length - len(each.tokens)) for each in requests]
