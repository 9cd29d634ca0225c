"""The one object that owns all that is kept of a model from one call to the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from treespec.decode._keeping import Keeper
from treespec.planning._account import Account
from treespec.planning._curve import MeasuredCurve
from treespec.targets.cpu._kept_copy import KeptCopy


@dataclass
class Record:
    # The model's device and dtype. With others, nothing below holds any longer.
    key: Hashable
    # The measured costs of steps, keyed by (whether steps are graphs, the method's name). Keeping
    # them means that only the first call has to explore tree sizes.
    curves: dict[tuple[bool, str], MeasuredCurve] = field(default_factory=dict)
    # What each head or draft model has gained and cost, for the same reason.
    accounts: WeakKeyDictionary[Any, Account] = field(default_factory=WeakKeyDictionary)
    # The result of each probe, keyed by its setup.
    probe_results: dict[Any, Any] = field(default_factory=dict)
    # The reasons for decoding without drafts that the user has already been warned of.
    warned: set[str] = field(default_factory=set)
    # The kinds of drafter with which graphs have failed.
    without_graphs: set[type] = field(default_factory=set)
    # Whether the Triton attention kernel, which graphs need, has proved unavailable for this model.
    lacks_triton: bool = False
    # (key, drafter) for the last drafter that a call gave by name. The key says what was loaded.
    cached_head: tuple[Any, Any] | None = None
    # The buffers and CUDA graphs of earlier calls.
    keeper: Keeper = field(default_factory=Keeper)
    # The 4-bit copy by which the model drafts for itself on a CPU.
    four_bit: KeptCopy = field(default_factory=KeptCopy)

    def free(self) -> None:
        """Gives up the memory, and keeps what was learned."""
        self.keeper.free()
        self.four_bit.free()


_records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()


def record_of(model: Any) -> Record:
    key, record = (model.device, model.dtype), _records.get(model)
    if record is None:
        return _records.setdefault(model, Record(key))
    if record.key != key:
        record.free()
        record = _records[model] = Record(key)
    return record
