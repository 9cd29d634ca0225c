"""Runs the model on a single thread. The server's other threads queue work for that thread."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from treespec.decode._request import Request
from treespec.engine._engine import Engine
from treespec.engine._jobs import Job

T = TypeVar("T")
Listener = Callable[[Request], None]


def settle(future: Future[T], function: Callable[[], T]) -> None:
    """Gives the future the function's outcome. If it is cancelled, the function never runs."""
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(function())
    except Exception as error:
        future.set_exception(error)


class ModelThread:
    def __init__(self, engine: Engine | None, max_batch: int) -> None:
        """`engine` is None if the engine cannot run the model. All work then uses `call`."""
        self.engine = engine
        # One client's choices leave a quarter of the slots, and at least one, to other clients.
        self._share = max(1, max_batch - max(1, max_batch // 4))
        self._inbox: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        # For each request, the jobs that were started with it and that the engine lacks so far.
        self._backlogs: dict[Request, dict[Request, Job]] = {}
        self._held_back = 0

    def run(self) -> None:
        """Runs queued work until `stop` is called, and steps the engine when there is none."""
        while True:
            try:
                work = self._inbox.get(block=not self._listeners)
            except Empty:
                work = self._step
            if work is None:
                return
            work()

    def stop(self) -> None:
        self._inbox.put(None)

    def start(self, jobs: list[Job], listener: Listener) -> None:
        """Queues the jobs for the engine.

        `listener` is called on the model's thread whenever a job's request gains tokens or ends.
        """

        def queue() -> None:
            backlog = {job.request: job for job in jobs}
            self._listeners |= dict.fromkeys(backlog, listener)
            self._backlogs |= dict.fromkeys(backlog, backlog)
            self._held_back += len(jobs)
            for _ in range(self._share):
                self._queue_next(backlog)

        self._inbox.put(queue)

    def abort(self, request: Request) -> None:
        def abort() -> None:
            if self._backlogs.get(request, {}).pop(request, None):
                del self._listeners[request], self._backlogs[request]
                self._held_back -= 1
            elif self.engine is not None and request in self._listeners:
                self.engine.abort(request)

        self._inbox.put(abort)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` on the model's thread, between two steps of the engine.

        Returns a future for the result. If that is cancelled in time, the function never runs.
        """
        future: Future[T] = Future()
        self._inbox.put(partial(settle, future, function))
        return future

    @property
    def waiting(self) -> int:
        return self.engine.waiting + self._held_back if self.engine else self._inbox.qsize()

    @property
    def running(self) -> int:
        return max(0, len(self._listeners) - self.waiting)

    def _step(self) -> None:
        assert self.engine is not None
        for request in self.engine.step():
            self._listeners[request](request)
            if request.finish_reason:
                del self._listeners[request]
                self._queue_next(self._backlogs.pop(request))

    def _queue_next(self, backlog: dict[Request, Job]) -> None:
        assert self.engine is not None
        if backlog:
            self.engine.queue(backlog.pop(next(iter(backlog))))
            self._held_back -= 1
