"""The threads that tokenize, so arranged that a large request does not hold up a small one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from queue import PriorityQueue
from typing import TypeVar

from treespec.serving._model_thread import settle
from treespec.serving._prompts import Encoder

T = TypeVar("T")
SMALL_BYTES = 2**14  # A request with no more text than this, and no media, has a lane of its own.


class Lane:
    """A thread with its own encoder. It takes the smallest waiting task first."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._thread, self._numbers = encoder, ThreadPoolExecutor(1), count()
        self._waiting: PriorityQueue[tuple[int, int, Callable[[], None]]] = PriorityQueue()

    async def run(self, size: int, task: Callable[[Encoder], T]) -> T:
        future: Future[T] = Future()
        work = partial(settle, future, partial(task, self._encoder))
        self._waiting.put((size, next(self._numbers), work))
        self._thread.submit(lambda: self._waiting.get()[2]())
        return await asyncio.wrap_future(future)
