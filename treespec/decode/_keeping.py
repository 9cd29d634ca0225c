"""Keeping a model's workspaces from call to call, for as long as the card has room for them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from treespec.decode._card_memory import free_when_short, no_capture, spare_bytes
from treespec.decode._cuda_graph import GraphPool
from treespec.decode._devices import wait_for
from treespec.decode._workspace import Workspace

KEPT_SHARE = 1 / 8  # the most of the card's spare memory that a model keeps between calls


@dataclass(eq=False)
class _Shelf:
    """Idle workspaces whose graphs share a pool, so that only one of them may run at a time."""

    pool: GraphPool
    version: Hashable  # of the model, when the graphs were captured
    workspaces: dict[Hashable, Workspace] = field(default_factory=dict)  # by setup, oldest first

    @property
    def buffer_bytes(self) -> int:
        return sum(each.nbytes for each in list(self.workspaces.values()))


class Keeper:
    """Lends out one model's workspaces.

    A call borrows a whole shelf. So the model has one pool, and more only if its calls overlap.
    """

    def __init__(self) -> None:
        self.idle: list[_Shelf] = []  # oldest first
        self._lent: list[_Shelf] = []
        self._is_first_call = True

    @contextmanager
    def lend(
        self, device: torch.device, version: Hashable, setup: Hashable, *, is_training: bool
    ) -> Iterator[Workspace]:
        """Lends the workspace that has the graphs of a call with this `setup`, or a new one.

        It is kept afterwards, unless the call failed or the workspace has outgrown its budget.
        """
        free_when_short(self)
        # A trainer's first call comes before its first step, so its peak is not yet known.
        budget = 0 if is_training and self._is_first_call else _budget(device)
        self._is_first_call = False
        shelf = self._borrow(device, version, setup)
        workspace = shelf.workspaces.pop(setup, None) or Workspace(device, shelf.pool)
        workspace.budget = budget
        try:
            yield workspace
            if workspace.is_worth_keeping:
                workspace.wipe()
                shelf.workspaces[setup] = workspace
            wait_for(device)  # The next call may be on another stream.
            with no_capture:
                # A pool in which a capture has failed is not used again.
                if workspace.captured and shelf in self._lent:
                    self.idle.append(shelf)
                self._trim(min(budget, _budget(device)))
        finally:
            with no_capture:
                self._lent = [each for each in self._lent if each is not shelf]

    def _borrow(self, device: torch.device, version: Hashable, setup: Hashable) -> _Shelf:
        with no_capture:
            idle = [each for each in self.idle if each.pool.device == device]
            for each in idle:
                if each.version != version:
                    each.version, each.workspaces = version, {}
            fitting = [each for each in idle if setup in each.workspaces] or idle
            shelf = fitting[-1] if fitting else _Shelf(GraphPool(device), version)
            self.idle = [each for each in idle if each is not shelf]
            self._lent.append(shelf)
        return shelf

    def _trim(self, budget: int) -> None:
        """Drops the workspaces that have been idle for longest, and their pool with the last."""
        while sum(each.pool.nbytes + each.buffer_bytes for each in self.idle) > max(0, budget):
            if workspaces := self.idle[0].workspaces:
                del workspaces[next(iter(workspaces))]
            else:
                del self.idle[0]

    @property
    def nbytes(self) -> int:
        """The memory that `free` would give up."""
        buffers = sum(each.buffer_bytes for each in self.idle + self._lent)
        return buffers + sum(each.pool.nbytes for each in self.idle)

    def free(self) -> None:
        """Drops all that is idle. What a running call uses is dropped when that call ends."""
        with no_capture:
            for each in self._lent:
                each.workspaces.clear()
            self.idle, self._lent = [], []


def _budget(device: torch.device) -> int:
    return int(KEPT_SHARE * spare_bytes(device))
