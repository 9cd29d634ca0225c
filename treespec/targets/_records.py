"""What is remembered of a model from one call to the next."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from treespec.decode._devices import wait_for
from treespec.decode._workspace import Workspace
from treespec.planning._timing import CostCurve
from treespec.targets._fingerprint import fingerprint

KEPT_SHARE, LEAST_KEPT = 0.05, 64 * 2**20  # of the model's bytes, so a trainer gets the rest back


class Kept(NamedTuple):
    model: Hashable  # its fingerprint
    setup: Hashable
    workspace: Workspace


@dataclass
class Record:
    # By whether steps are graphs, and their method. With these, only a first call has to explore.
    curves: dict[tuple[bool, str], CostCurve] = field(default_factory=dict)
    # The sizes of step that have run eagerly on an accelerator, and so have their kernels.
    sizes_met: set[tuple[int, int]] = field(default_factory=set)
    # By what was probed: what went wrong, or "".
    faults: dict[Any, str] = field(default_factory=dict)
    # The reasons for decoding without drafts that have had their warning.
    warned: set[str] = field(default_factory=set)
    # The kinds of drafter with which graphs have failed.
    without_graphs: set[type] = field(default_factory=set)
    # Whether its tree attention has turned out to lack the kernel that a graph needs.
    lacks_triton: bool = False
    # The last drafter that a call gave by name, after what it was loaded for.
    named_head: tuple[Any, Any] | None = None
    # The workspaces that no call is using, oldest first.
    kept: list[Kept] = field(default_factory=list)


_records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()
_lock = Lock()


def record_of(model: Any) -> Record:
    return _records.setdefault(model, Record())


@contextmanager
def leased_workspace(model: Any, device: torch.device, setup: Hashable) -> Iterator[Workspace]:
    """One with the graphs of an earlier call that had this `setup`, if any is free, or a new one.

    Afterwards it stays with the model, unless the call failed or it has outgrown the budget.
    """
    kept, current = record_of(model).kept, fingerprint(model)
    with _lock:
        kept[:] = [each for each in kept if each.model == current]
        at = next((at for at, each in enumerate(kept) if each.setup == setup), None)
        workspace = Workspace(device, captured=True) if at is None else kept.pop(at).workspace
    size = sum(each.nbytes for each in model.parameters())
    workspace.budget = max(LEAST_KEPT, int(KEPT_SHARE * size))
    yield workspace
    if workspace.is_worth_keeping:
        workspace.wipe()
        wait_for(device)  # The next call may be on another stream.
        with _lock:
            kept.append(Kept(current, setup, workspace))
            while sum(each.workspace.nbytes for each in kept) > workspace.budget:
                del kept[0]


def free_workspaces(model: Any) -> None:
    """A call that is running gives its own back to the old list, and so frees it too."""
    record_of(model).kept = []
