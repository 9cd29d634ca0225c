"""An engine that outlives a call."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from treespec.decode._request import Request
from treespec.hf._scheduler import Scheduler


class Engine:
    """Decodes requests that join and leave between steps, up to `max_batch` at a time.

    `max_length` bounds a request's prompt and answer together, and is the model's context unless
    given. `options` are those of `enable`, but for `seed`, which belongs to a request.
    """

    def __init__(
        self, model: Any, *, max_batch: int = 8, max_length: int | None = None, **options: Any
    ) -> None:
        self._scheduler = Scheduler(model, max_batch, max_length, options, weights_may_change=True)

    def add(
        self, ids: Sequence[int] | Tensor, *, cache_key: Hashable = None, **settings: Any
    ) -> Request:
        """Queues a prompt, with `generate`'s keywords. Bad ones raise here. Any thread may call it.

        It starts from the longest prefix that a request with an equal `cache_key` has left cached.
        """
        job = self._scheduler.read(ids, cache_key, settings)
        self._scheduler.queue([job])
        return job.request

    def abort(self, request: Request) -> None:
        """Ends it at the next step, unless it has ended already. Any thread may call it."""
        self._scheduler.abort(request)

    @property
    def busy(self) -> bool:
        """Whether `step` has any request still to report."""
        return self._scheduler.busy

    def step(self) -> list[Request]:
        """Admits waiting requests and takes one step. Returns those that got tokens or ended."""
        return self._scheduler.step()
