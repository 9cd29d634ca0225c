"""What is remembered of a model from one call to the next."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from treespec.planning._timing import CostCurve


@dataclass
class Record:
    # By whether steps are graphs. With these, only a model's first call has to explore.
    curves: dict[bool, CostCurve] = field(default_factory=dict)
    # By the attention that was probed: whether its logits were right.
    probes: dict[Any, bool] = field(default_factory=dict)
    # The kinds of drafter with which graphs have failed.
    without_graphs: set[type] = field(default_factory=set)
    # The last drafter that a call gave by name, after what it was loaded for.
    named_head: tuple[Any, Any] | None = None


_records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()


def record_of(model: Any) -> Record:
    return _records.setdefault(model, Record())
