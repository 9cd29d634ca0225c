"""`Engine` queues requests, prefills them in chunks and batches steps."""

from collections import deque
from collections.abc import Generator, Hashable, Sequence
from contextlib import ExitStack
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from treespec.core._checks import checked_integer
from treespec.decode._batch import Batch
from treespec.decode._drafts import DraftsMaker
from treespec.decode._protocols import UNBOUNDED, Output
from treespec.decode._request import Request, fail
from treespec.drafters._drafters import PrivateLookup
from treespec.engine._jobs import Job, TooLongToScore, read_job
from treespec.engine._prefixes import Prefixes
from treespec.generation._call import Call, Phase
from treespec.generation._options import check_names, read_options
from treespec.targets._cache import Loan
from treespec.targets._fingerprint import checksum
from treespec.targets._models import device_of, position_limit, rope_switches, text_config
from treespec.targets._row_inputs import read_row_inputs
from treespec.targets._wrappers import more_compilations, unwrapped
from treespec.targets.exactness._method import can_chunk_prefill
from treespec.targets.exactness._quantised import has_observers
from treespec.targets.exactness._refusals import check_model

CPU_CHUNK, ACCELERATOR_CHUNK = 128, 1024
MAX_SCORED_LOGITS = 2**28  # of a prompt that cannot be prefilled in chunks


class Engine:
    """Decodes requests that join and leave between steps, up to `max_batch` at a time.

    `max_length` bounds a request's prompt and answer together, and defaults to the model's context
    length. `options` are those of `enable`, except `seed`, which is given to `add`.
    """

    def __init__(
        self, model: Any, *, max_batch: int = 8, max_length: int | None = None, **options: Any
    ) -> None:
        self._wrapper, self._model = model, unwrapped(model)
        check_model(self._model)
        check_names("Engine", options, left_out="seed")
        self._size = checked_integer(max_batch, "max_batch", 1, 2**16)
        self._max_length = position_limit(self._model)
        if max_length is not None:
            self._max_length = checked_integer(max_length, "max_length", 2, self._max_length)
        self._options = read_options(self._model, new_lookup=PrivateLookup, **options)
        is_cpu = device_of(self._model).type == "cpu"
        self.chunk = CPU_CHUNK if is_cpu else ACCELERATOR_CHUNK  # of a prompt, between two steps
        # A cached prefix is reused only if the weights' checksum is the same, which takes about a
        # pass. An owner that knows that they never change can save that.
        self.weights_may_change = True
        self._jobs: dict[Request, Job] = {}  # every job whose end has not been reported
        self._waiting: deque[Job] = deque()
        self._aborted: deque[Request] = deque()
        self._active: list[Job] = []
        # The job that is in prefill, or that decodes outside the shared batch, with its `_serve`
        # generator. The generator advances once in each step.
        self._current: tuple[Job, Generator[None]] | None = None
        self._unread = 0  # prompt tokens that the current job has left, if it is between two chunks
        self._overtaken: list[tuple[Job, Generator[None]]] = []  # Each resumes after the next.
        # The jobs that must leave the shared batch where the model changes, and then go on alone.
        self._leaving: list[tuple[Job, Generator[None]]] = []
        self._batch: Batch | None = None
        self._setup: tuple[Any, ...] = (None,)  # what the batch was made for
        # The last request's method and shortcuts, kept because they are slow to work out.
        self._last_method: dict[Hashable, Any] = {}
        self._lease, self._lock, self._prefixes = ExitStack(), RLock(), Prefixes()

    def add(
        self, ids: Sequence[int] | Tensor, *, cache_key: Hashable = None, **settings: Any
    ) -> Request:
        """Queues a prompt, and returns its `Request`. Any thread may call this.

        `settings` are `generate`'s keywords, and bad ones raise here. The request reuses the
        longest prefix that an earlier request with an equal `cache_key` has left in the KV cache.
        With a `cache_key` of None it reuses nothing.
        """
        return self.queue(self.read(ids, cache_key, settings))

    def read(self, ids: Any, cache_key: Hashable, settings: dict[str, Any]) -> Job:
        """The first half of `add`. The server checks all a client's jobs before it queues any."""
        return read_job(self._wrapper, ids, cache_key, settings, self._max_length)

    def queue(self, job: Job) -> Request:
        """The second half of `add`."""
        self._jobs[job.request] = job
        self._waiting.append(job)
        return job.request

    @property
    def waiting(self) -> int:
        """How many requests have not begun their prefill."""
        return len(self._waiting)

    def abort(self, request: Request) -> None:
        """Ends the request at the next step, unless it has ended. Any thread may call this."""
        if request in self._jobs:
            self._aborted.append(request)
        elif getattr(request, "finish_reason", None) is None:
            raise ValueError(f"{request!r:.80} is not a request of this engine")

    @property
    def busy(self) -> bool:
        """Whether `step` has any request still to report."""
        return bool(self._jobs)

    @torch.inference_mode(False)  # A cache made in that mode could not be written outside it.
    @torch.no_grad()
    def step(self) -> list[Request]:
        """Admits waiting requests, takes one step, and returns those that got tokens or ended."""
        with self._lock, more_compilations(self._model):
            self._take_aborts()
            self._admit()
            if self._batch is not None and self._batch.busy:
                try:
                    self._batch.step()
                except BaseException as error:
                    self._fail_batch(error)
            self._step_alone()
            news = self._report()
            if any(each.finish_reason for each in news):
                self._trim()
            return news

    def _step_alone(self) -> None:
        for job, steps in self._leaving:
            try:
                if not job.request.finish_reason:
                    next(steps, None)
            except BaseException as error:
                job.request.end("error", error)
                if not isinstance(error, Exception):
                    raise

    def _trim(self) -> None:
        """Gives back the memory of texts that have ended and that no request can reuse."""
        if (batch := self._batch) is None:
            return
        target: Any = batch.target
        unused = [slot for slot in self._free_slots() if slot not in self._prefixes]
        lengths = batch.committed.copy()
        lengths[unused] = 0
        try:
            if target.cache.trim(lengths, target.max_tokens):
                batch.committed[unused] = batch.slots.past[unused] = 0
        except BaseException as error:
            self._fail_batch(error)

    def _take_aborts(self) -> None:
        while self._aborted:
            if (job := self._jobs.get(self._aborted.popleft())) is not None:
                job.request.end("abort")
                if job not in self._active:
                    self._waiting.remove(job)
                    self._active.append(job)
        self._release()

    def _release(self) -> None:
        if self._batch is not None:
            self._batch.release()
        if self._current is not None and self._current[0].request.finish_reason:
            self._current[1].close()
            self._current, self._unread = None, 0
        self._overtaken = [each for each in self._overtaken if not each[0].request.finish_reason]
        self._leaving = [each for each in self._leaving if not each[0].request.finish_reason]

    def _admit(self) -> None:
        self._tokens_to_read = self.chunk
        self._overtake()
        while (
            self._current
            or self._overtaken
            or (self._waiting and self._tokens_to_read > 0 and self._has_room())
        ):
            if self._current is None and self._overtaken:
                self._current = self._overtaken.pop()
            elif self._current is None:
                self._begin(self._waiting[0])
            assert self._current is not None
            self._unread = 0
            try:
                next(self._current[1])
                return
            except StopIteration:
                self._current = None
            except BaseException as error:
                self._current[0].request.end("error", error)
                self._current = None
                if not isinstance(error, Exception):
                    raise

    def _overtake(self) -> None:
        """Lets a much shorter prompt go first, if a slot is left for each one that it passes."""
        if self._current and self._unread and self._has_room():
            # Another thread may add to the queue meanwhile.
            shorter = (each for each in [*self._waiting] if 2 * len(each.prompt) < self._unread)
            if job := next(shorter, None):
                self._overtaken.append(self._current)
                self._begin(job)

    def _begin(self, job: Job) -> None:
        self._waiting.remove(job)
        self._active.append(job)
        self._current = job, self._serve(job)

    def _has_room(self) -> bool:
        return sum(not each.request.finish_reason for each in self._active) < self._size

    def _free_slots(self) -> list[int]:
        held = self._batch.slots.requests if self._batch else [None] * self._size
        return [slot for slot, request in enumerate(held) if request is None]

    def _serve(self, job: Job) -> Generator[None]:
        """Prefills the job's prompt, and then puts its request in a slot of the shared batch.

        A request that cannot share passes is decoded here on its own. The generator yields whenever
        the batch should take a step.
        """
        steps = job.take_steps()
        model = steps.shortcuts.fingerprint
        shared, job.shared = job.shared, None
        kind = model, steps.mask is None, has_observers(self._model)
        call = Call(steps, job.rules.max_length, self._options, self._last_method.get(kind))
        self._last_method = {kind: (call.best, steps.shortcuts)}
        can_share = not self._options.has_users_batch_drafter and steps.checked.start == 0
        in_parts = can_share and can_chunk_prefill(call.steps, call.best)
        weights = None
        if in_parts and job.cache_key is not None:
            weights = checksum(self._model) if self.weights_may_change else ()
        if shared is not None and shared.steps is not None and shared.output is not None:
            call.steps, output, memory = shared.steps.fork(), shared.output, shared.memory
        else:
            if in_parts:
                reusable = weights if model == self._setup[0] and job.scores is None else None
                output, memory = yield from self._read_in_parts(job, call, reusable)
            else:
                most = MAX_SCORED_LOGITS // text_config(self._model).vocab_size
                if job.scores is not None and len(job.prompt) > most:
                    raise TooLongToScore(f"can score a prompt of at most {most} tokens here")
                (output, memory), self._tokens_to_read = call.read_prompts(), 0
            if shared is not None:
                shared.steps, shared.output, shared.memory = steps.fork(), output, memory
        call.end_prefill(output, memory)
        del shared, output, memory  # Free them, as this generator may last as long as the request.
        method, tokens = call.phase.method, call.phase.tokens
        can_leave = tokens == UNBOUNDED or not isinstance(self._options.drafter, DraftsMaker)
        if not (can_share and can_leave and method.name == "tree"):
            yield from call.decode([job.request], None)
            return
        call.phase = Phase(method)  # The batch serves other requests after this one's `tokens`.

        inputs = read_row_inputs(call.steps).without_media()
        # Long RoPE takes its frequencies from the furthest position in a pass.
        root = int(call.steps.last_positions()[0]) + 1
        sides = [root >= switch for _, switch in rope_switches(self._model)]
        setup = model, method.attention, inputs.kind, sides
        while self._batch is not None and setup != self._setup and self._batch.busy:
            yield  # This request cannot share a pass with the running ones, so wait for them.
        try:
            if self._batch is None or setup != self._setup:
                self.close()
                self._batch = call.open(
                    self._lease, self._size, inputs, self._max_length, closed=False
                )
                self._setup = setup
            slot, target = self._prefixes.best_slot(job, self._free_slots()), self._batch.target
            loan = target.admit(slice(slot, slot + 1), call.steps.cache, call.length, inputs)
            self._prefixes.put(slot, job, loan, weights)
            call.watch.restart()
            loan.take()
            call.start(self._batch, slot, [job.request])
            if tokens < self._batch.slots.remaining[slot]:
                self._batch.slots.remaining[slot] = tokens
                self._leaving.append((job, _leave(self._batch, job.request, call, loan)))
        except BaseException as error:
            job.request.end("error", error)
            self._fail_batch(error)

    def _read_in_parts(
        self, job: Job, call: Call, weights: Hashable
    ) -> Generator[None, None, tuple[Output, Any]]:
        steps, start, memory = call.steps, 0, None
        outputs: list[Output] = []
        if weights is not None and self._batch is not None:
            found = self._prefixes.longest(
                job, weights, self._batch.committed, call.head is not None
            )
            if found is not None:
                loan, start = found
                steps.inputs[steps.keyword] = loan.prefix(start)
                memory, job.request.cached_tokens = self._batch.drafts.memory(loan.indices), start
        while start < (length := steps.text.shape[1]):
            if outputs:
                call.watch.lap("prefill")
                self._unread = length - start
                yield
                call.watch.restart()
            end = min(length, max(start + self.chunk, job.media_end))
            outputs.append(call.prefill(range(start, end)))
            self._tokens_to_read, start = self._tokens_to_read - (end - start), end
        states = zip(*(each.hidden_states for each in outputs), strict=True)
        return Output(outputs[-1].logits, tuple(torch.cat(s, 1) for s in states)), memory

    def _fail_batch(self, error: BaseException) -> None:
        """Ends every request in the shared batch with `error`. Waiting requests will still run."""
        if self._batch is not None:
            fail(self._batch.slots.running, error)
            self._batch.slots.workspace.budget = 0
        self.close()
        if not isinstance(error, Exception):
            raise error

    def close(self) -> None:
        """Drops the batch, and returns its buffers and graphs to the model for later calls."""
        self._batch, self._prefixes = None, Prefixes()
        self._lease.close()

    def _report(self) -> list[Request]:
        news = [job for job in self._active if job.report()]
        self._release()
        self._active = [job for job in self._active if not job.request.finish_reason]
        for job in news:
            if job.request.finish_reason:
                del self._jobs[job.request]
        return [job.request for job in news]


def _leave(batch: Batch, request: Request, call: Call, loan: Loan) -> Generator[None]:
    """Waits until the request has had its tokens in the batch, and then decodes it alone."""
    while batch.slots.remaining[request.slot]:
        yield
    cache = loan.copy(int(batch.committed[request.slot]))
    batch.remove(request)
    del batch, loan  # The engine may drop them before this request ends.
    yield from call.resume(request, cache)
