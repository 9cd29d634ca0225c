"""Prefix caching: the texts whose KV cache is still in a slot, for later requests to reuse."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from treespec.decode._protocols import Integers
from treespec.engine._jobs import Job
from treespec.targets._cache import Loan


class _CachedText(NamedTuple):
    job: Job
    loan: Loan
    weights: Hashable  # the checksum of the model's weights at the time of the prefill


class Prefixes:
    def __init__(self) -> None:
        self._held: dict[int, _CachedText] = {}  # by slot, the least recently used first

    def put(self, slot: int, job: Job, loan: Loan, weights: Hashable) -> None:
        """Records that the slot holds the job's text. If `weights` is None, it is never reused."""
        self._held.pop(slot, None)
        if weights is not None:
            self._held[slot] = _CachedText(job, loan, weights)

    def __contains__(self, slot: int) -> bool:
        return slot in self._held

    def longest(
        self, job: Job, weights: Hashable, committed: Integers, for_head: bool
    ) -> tuple[Loan, int] | None:
        """Returns the cache with the longest reusable prefix of the job's prompt, and that length.

        With `for_head` the match is one token shorter, because each entry in a head's cache also
        depends on the next token.
        """
        best, most = None, max(0, job.media_end - 1)
        for slot, held in self._held.items():
            if held.weights == weights and held.job.request.error is None:
                wanted = min(_reusable_length(held.job, job) - for_head, len(job.prompt) - 1)
                # The last token of a text is never cached, even if a draft went past a stop.
                wanted = min(wanted, len(held.job.text()) - 1)
                if (
                    length := held.loan.longest_prefix(int(committed[slot]), max(0, wanted))
                ) > most:
                    best, most = slot, length
        if best is None:
            return None
        self._held[best] = self._held.pop(best)
        return self._held[best].loan, most

    def best_slot(self, job: Job, free: list[int]) -> int:
        """Chooses which of the `free` slots the job overwrites.

        First choice is a slot whose whole prompt the job continues, then an empty slot, and then
        the least recently used one.
        """
        held = [slot for slot in self._held if slot in free]
        continued = [
            s
            for s in held
            if _reusable_length(self._held[s].job, job) >= len(self._held[s].job.prompt)
        ]
        return [*continued, *(slot for slot in free if slot not in self._held), *held][0]


def _reusable_length(earlier: Job, job: Job) -> int:
    """Returns how many of the prompt's first tokens the job may take from the earlier job's
    text.
    """
    if earlier.media != job.media:
        return 0
    if job.may_reuse is None:
        length = len(job.prompt) * (earlier.cache_key == job.cache_key)
    else:
        length = job.may_reuse(earlier.cache_key)
    return common_prefix(earlier.text(), job.prompt[:length])


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.cumprod(first[:length] == second[:length]).sum())
