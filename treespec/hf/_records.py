"""What is remembered of a model from one call to the next."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from treespec.planning._timing import CostCurve


@dataclass
class Record:
    # By whether steps are graphs, and their method. With these, only a first call has to explore.
    curves: dict[tuple[bool, str], CostCurve] = field(default_factory=dict)
    # By what was probed: what went wrong, or "".
    faults: dict[Any, str] = field(default_factory=dict)
    # The reasons for decoding without drafts that have had their warning.
    warned: set[str] = field(default_factory=set)
    # The kinds of drafter with which graphs have failed.
    without_graphs: set[type] = field(default_factory=set)
    # The last drafter that a call gave by name, after what it was loaded for.
    named_head: tuple[Any, Any] | None = None


_records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()


def record_of(model: Any) -> Record:
    return _records.setdefault(model, Record())
