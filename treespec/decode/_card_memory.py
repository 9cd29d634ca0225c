"""How much memory a card has to spare, and making room on it when it runs out."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import RLock
from typing import Protocol, TypeVar
from weakref import WeakSet

import torch

T = TypeVar("T")

# While any thread captures, torch can neither destroy a graph, nor free the card's memory, nor draw
# from its default generator. Hold this lock to do any of the four.
no_capture = RLock()


class Holder(Protocol):
    """Something that holds memory which it can do without."""

    @property
    def nbytes(self) -> int: ...

    def free(self) -> None: ...


_holders: WeakSet[Holder] = WeakSet()


def spare_bytes(device: torch.device) -> int:
    """Returns what the card would have left if this process reached its peak again."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


def free_when_short(holder: Holder) -> None:
    """Has `holder` freed whenever torch runs out of memory on a card, in anyone's code."""
    with no_capture:
        _holders.add(holder)
        _observe_torch()


@cache
def _observe_torch() -> None:
    def observer(*_: int) -> None:
        if not torch.cuda.is_current_stream_capturing():
            make_room()

    with suppress(RuntimeError):  # The allocator "cudaMallocAsync" takes no observer.
        torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def make_room() -> None:
    with no_capture:
        for holder in list(_holders):
            holder.free()


def with_room(function: Callable[[], T]) -> T:
    """Calls `function`, and calls it again if it lacked memory that a holder has now freed."""
    if any(each.nbytes for each in list(_holders)):
        with suppress(torch.OutOfMemoryError):
            return function()
        make_room()
    return function()
