"""Making torch's idle threads sleep soon while other programs want the cores.

By default they spin for milliseconds, and so keep the thread that they wait for from running.
OpenMP reads `GOMP_SPINCOUNT` only when it is loaded. But it barely spins while it has more threads
than there are cores, so an extra team that only sleeps has the same effect.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from time import perf_counter, sleep, thread_time

import torch

from treespec.cpu import _kernels

WINDOW_SECONDS = 0.1  # of work, over which the thread's share of a core is measured
BUSY_SHARE = 0.75  # A thread that ran for less of that time had to share its core.
HOLD_SECONDS = 10  # before the threads may spin again, and the share is measured anew
USERS_CHOICES = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"


class Sharing:
    def __init__(self) -> None:
        self._elapsed = self._ran = self._held_until = 0.0

    @contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        """Measures work that would keep the calling thread running on an idle machine."""
        start, ran = perf_counter(), thread_time()
        yield
        if device.type != "cpu" or start < self._held_until:
            return
        self._elapsed += perf_counter() - start
        self._ran += thread_time() - ran
        if self._elapsed >= WINDOW_SECONDS:
            is_ours = torch.get_num_threads() > 1 and not any(map(os.getenv, USERS_CHOICES))
            if is_ours and self._ran < BUSY_SHARE * self._elapsed:
                self._held_until = perf_counter() + HOLD_SECONDS
                Thread(target=_hold_a_team, name="treespec-sharing", daemon=True).start()
            self._elapsed = self._ran = 0


def _hold_a_team() -> None:
    # OpenMP counts one leader in all, and then the other threads of each team.
    _kernels.start_team(max(2, (os.cpu_count() or 1) - torch.get_num_threads() + 2))
    sleep(HOLD_SECONDS)


SHARING = Sharing()
