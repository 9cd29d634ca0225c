"""The buffers that steps work in, and the graphs that were captured over them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from treespec.decode._graphs import Graphs

T = TypeVar("T")


class Workspace:
    """A graph knows only addresses. So every tensor that outlives a step comes from here, by name,
    and a later call that asks for the same names can replay the same graphs.
    """

    def __init__(self, device: torch.device, *, captured: bool = False) -> None:
        """`device` is that of the trees. If `captured`, no step may read a value on the host."""
        self.device, self.captured, self.graphs = device, captured, Graphs(device, captured)
        self.budget = 0  # the most bytes with which it is kept for another call
        self._buffers: dict[Hashable, Tensor] = {}
        self._objects: dict[Hashable, Any] = {}

    def buffer(
        self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, device: Any = None
    ) -> Tensor:
        """It starts as zeros. Asking for another size replaces it, and drops the graphs."""
        held, device = self._buffers.get(name), device or self.device
        if held is not None:
            if (held.shape, held.dtype, held.device) == (tuple(shape), dtype, device):
                return held
            self.graphs.clear()
        with torch.inference_mode(False):  # A later call may be outside that mode.
            held = self._buffers[name] = torch.zeros(tuple(shape), dtype=dtype, device=device)
        return held

    def upload(self, name: Hashable, values: np.ndarray, device: Any = None) -> Tensor:
        """Copies an array into a buffer. CUDA stages it at once, and the host does not wait."""
        source = torch.from_numpy(values)
        buffer = self.buffer(name, source.shape, source.dtype, device)
        return buffer.copy_(source, non_blocking=buffer.is_cuda)

    def shape_of(self, name: Hashable) -> tuple[int, ...] | None:
        return self._buffers[name].shape if name in self._buffers else None

    def keep(self, name: Hashable, make: Callable[[], T]) -> T:
        """For a small object with tensors of its own. It is made once."""
        if name not in self._objects:
            with torch.inference_mode(False):
                self._objects[name] = make()
        kept: T = self._objects[name]
        return kept

    @property
    def nbytes(self) -> int:
        return self.graphs.nbytes + sum(each.nbytes for each in self._buffers.values())

    @property
    def is_worth_keeping(self) -> bool:
        return self.graphs.enabled and self.nbytes <= self.budget

    def hand_out(self, *views: Tensor) -> tuple[Tensor, ...]:
        """For a caller to keep. They are copied if another call will use the buffers."""
        return tuple(each.clone() for each in views) if self.is_worth_keeping else views

    def wipe(self) -> None:
        """Leaves nothing of a call's text, keys or values."""
        for each in self._buffers.values():
            each.zero_()
