"""A step's work on the device: verify, accept and commit, in one graph and with one wait."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode import _devices
from treespec.decode._acceptance import EveryRow, emit, walk
from treespec.decode._drafts import Drafts
from treespec.decode._protocols import Booleans, Integers, Output, Prefill, Target
from treespec.decode._request import Request, Rule
from treespec.decode._sampling import Sampler
from treespec.decode._slots import Slots
from treespec.decode._stats import Stopwatch
from treespec.drafters._lookup import TOP_LOGITS
from treespec.speculation._speculator import Speculator


class Verified(NamedTuple):
    """The result of a step. Everything but `logits` is on the host."""

    accepted: Accepted
    counts: list[int] | None  # how many of each path's tokens were emitted, or None for all
    logits: Tensor  # [rows, V]
    top: list[np.ndarray]  # each row's top logits and their tokens; empty if not computed
    has_nan: bool  # If so, nothing was accepted.


class OnDevice(NamedTuple):
    """The result of verifying trees, while it is still on the device."""

    tree: Tree
    output: Output
    # Whether a pass with drafts gave a NaN. Masks do not stop a NaN, so a wrong draft's NaN may
    # have spoiled the other rows.
    has_nan: Tensor
    top: tuple[Tensor, ...]  # each row's greatest logits and their tokens, if a lookup needs them


class Runner:
    def __init__(
        self, target: Target, slots: Slots, speculator: Speculator, drafts: Drafts, watch: Stopwatch
    ) -> None:
        self.target, self.slots, self.drafts, self.watch = target, slots, drafts, watch
        self.speculator, self.workspace, self.sampler = speculator, slots.workspace, Sampler(slots)
        self.was_steady = True  # whether the last pass took its usual time
        self._every_row: EveryRow | None = None
        self._is_simple = False  # whether the `Speculator` can choose every request's tokens
        self._with_logprobs: list[Request] = []

    def enrol(self, requests: list[Request], logits: Tensor) -> None:
        """Takes up the requests' settings. `logits` are any of the model's, ``[..., V]``."""
        self.vocabulary, self.device = logits.shape[-1], logits.device
        self.sampler.add(requests, self.vocabulary)
        for request in requests:
            self.speculator._set_sampling(request.slot, *self.sampler.settings_of(request))

    def start(self, requests: list[Request], prefill: Prefill) -> None:
        """Gives new requests their first tokens."""
        logits, count = prefill.output.logits[:, 0], len(self.slots)
        self.slots.upload()
        roots = Tree.empty(1, batch=count)
        starts = np.arange(count) - requests[0].slot
        accepted = walk(self.sampler, requests, roots, logits, starts)
        _note_logprobs(requests, accepted, logits, starts)

    def regroup(self) -> None:
        """Chooses how paths are accepted. Call it after requests have joined or left."""
        requests, every_row = self.slots.running, EveryRow(self.sampler, self.slots)
        mode, is_together = every_row.mode, self.device == self.workspace.device
        needs_host = any(each.group and each.group.needs_each_token for each in requests)
        # On a CPU, choosing tokens for rows that the path never reaches is wasted work.
        on_host = is_together and self.device == _devices.HOST and not self.workspace.captured
        is_possible = is_together and all(
            each.sampling.rule != Rule.TORCH or each.sampling.device == self.device
            for each in requests
        )
        fits = not (needs_host or on_host) and (every_row.is_greedy or is_possible)
        self._every_row = every_row if fits else None
        is_special = needs_host or mode.penalty or mode.grammar or Rule.TORCH in mode.rules
        self._is_simple = on_host and not is_special
        self._with_logprobs = [each for each in requests if each.top_logprobs is not None]

    def run(self, tree: Tree, as_tensors: Tree, rows: int, live: Booleans) -> Verified:
        """Verifies the trees, which are on the host, and gives the requests their tokens."""
        variant = self.target.reserve(self.slots.past, live, tree.width)
        self.drafts.reserve(tree.width)
        self.slots.upload()
        self.was_steady = True
        if self._is_simple:
            verified = self._run_on_host(tree, as_tensors, rows)
        else:
            fields = np.stack([tree.tokens, tree.parents])
            uploaded = self.workspace.upload(("tree", tree.width), fields)
            key = tree.width, rows, variant, self.speculator._reads_logits
            verified = self._run_on_device(tree, uploaded, rows, key)
        if self._with_logprobs:
            starts = self.speculator._starts
            _note_logprobs(self._with_logprobs, verified.accepted, verified.logits, starts)
        return verified

    def _run_on_host(self, tree: Tree, as_tensors: Tree, rows: int) -> Verified:
        self.watch.lap("bookkeeping")
        output = self.target.verify(as_tensors, self.slots.state, rows)
        self.watch.lap("verify")
        if (paths := self.speculator._choose(output._logits)) is None:
            return self._walk(tree, self._inspect(as_tensors, output))
        accepted, in_torch, moves = paths
        counts = emit(self.slots.running, accepted)
        self.watch.lap("choose")
        self._commit(as_tensors, in_torch, output, moves=moves)
        return Verified(accepted, counts, output._logits, [], False)

    def _run_on_device(
        self, tree: Tree, fields: Tensor, rows: int, key: tuple[object, ...]
    ) -> Verified:
        self.watch.lap("bookkeeping")
        if (every_row := self._every_row) is None:
            done = self.workspace.graphs.run(
                ("verify", *key), lambda: self._verify(fields, rows), lambda d: [d.output._logits]
            )
            self.was_steady = self.workspace.graphs.was_steady
            return self._walk(tree, done)
        every_row.draw_noise(tree, rows, self.vocabulary)
        every_row.lay_masks(tree, rows, self.speculator._starts, self.vocabulary)
        done, path = self._whole_step(("step", *key, every_row.mode), fields, rows, every_row)
        *arrays, failed, has_nan = _devices.download(*done.top, *path, done.has_nan)
        self.was_steady = self.workspace.graphs.was_steady
        self.watch.lap("verify")
        top, accepted = arrays[:-3], self.speculator._paths
        accepted.rows[:], accepted.tokens[:], accepted.counts[:] = arrays[-3:]
        counts = every_row.emit(accepted, failed)
        self.watch.lap("choose")
        return Verified(accepted, counts, done.output._logits, top, bool(has_nan))

    def _walk(self, tree: Tree, done: OnDevice) -> Verified:
        *top, has_nan = _devices.download(*done.top, done.has_nan)
        self.watch.lap("verify")
        requests, logits = [] if has_nan else self.slots.running, done.output._logits
        accepted = walk(self.sampler, requests, tree, logits, self.speculator._starts)
        self.watch.lap("choose")
        on_device = accepted.to(self.slots.state.root)
        self._commit(done.tree, on_device, done.output)
        return Verified(accepted, None, logits, top, bool(has_nan))

    def _whole_step(
        self, key: tuple[object, ...], fields: Tensor, rows: int, every_row: EveryRow
    ) -> tuple[OnDevice, list[Tensor]]:
        """Verifies, accepts and commits in one graph.

        Returns the pass, and a list of the paths' rows, tokens and counts and the failure flags.
        """
        state, target = self.slots.state, self.target

        def step(commits_drafts: bool = True) -> tuple[OnDevice, list[Tensor]]:
            done = self._verify(fields, rows)
            limit = state.remaining * ~done.has_nan
            accepted, failed = every_row.accept(done.tree, done.output, state, limit)
            self.watch.lap("choose")
            self._commit(done.tree, accepted, done.output, commits_drafts=commits_drafts)
            return done, [accepted.rows, accepted.tokens, accepted.counts, failed]

        def effects(result: tuple[OnDevice, list[Tensor]]) -> list[Tensor]:
            return [result[0].output._logits, *result[1], *target.written(state, fields.shape[2])]

        rehearsal = None if self.drafts.is_idempotent else lambda: step(commits_drafts=False)
        return self.workspace.graphs.run(key, step, effects, target.recurrent_states(), rehearsal)

    def _verify(self, fields: Tensor, rows: int) -> OnDevice:
        tree = Tree(fields[0], fields[1])
        return self._inspect(tree, self.target.verify(tree, self.slots.state, rows))

    def _inspect(self, tree: Tree, output: Output) -> OnDevice:
        logits, top, remaining = output._logits, (), self.slots.state.remaining
        if logits.device != remaining.device:
            # The next copy would wait anyway. Waiting here books the time under "verify".
            _devices.wait_for(logits.device)
        self.watch.lap("verify")
        if self.speculator._reads_logits and (self.workspace.captured or not logits.is_cpu):
            best, tokens = logits.topk(min(TOP_LOGITS, logits.shape[1]))
            top = best.float(), tokens  # type: ignore[assignment]
        if tree.width == 1:
            return OnDevice(tree, output, remaining.new_zeros((), dtype=torch.bool), top)
        # A NaN in a row's hidden state reaches all of its logits, so checking one is enough.
        is_nan = logits[:, 0].isnan().to(remaining.device)
        has_nan = (is_nan & (remaining > 0)[output._layout().requests]).any()
        return OnDevice(tree, output, has_nan, top)

    def _commit(
        self,
        tree: Tree,
        accepted: Accepted,
        output: Output,
        *,
        commits_drafts: bool = True,
        moves: bool = True,
    ) -> None:
        self.target.commit(accepted, output, self.slots.state, moves)
        self.watch.lap("bookkeeping")
        if commits_drafts:
            self.drafts.commit(tree, accepted, output, self.slots.state)
            self.watch.lap("draft")


def _note_logprobs(
    requests: list[Request], accepted: Accepted, logits: Tensor, starts: Integers
) -> None:
    for request in requests:
        if request.top_logprobs is not None and (new := request.tokens[len(request.logprobs) :]):
            rows = starts[request.slot] + accepted.rows[request.slot, : len(new)]
            request.note_logprobs(logits[rows.tolist()])
