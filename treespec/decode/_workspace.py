"""The buffers that steps work in, and the graphs that were captured over them."""

import math
import mmap
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from treespec.decode._card_memory import with_room
from treespec.decode._cuda_graph import GraphPool
from treespec.decode._graphs import Graphs

T = TypeVar("T")


class Workspace:
    """Named buffers, and the CUDA graphs that were captured over them.

    A graph records its tensors' addresses, so every tensor that outlives a step must come from
    here. A later call that asks for the same names gets the same addresses, and can replay the same
    graphs.
    """

    def __init__(self, device: torch.device, pool: GraphPool | None = None) -> None:
        """`device` holds the trees. With a `pool`, steps are captured in it."""
        self.device, self.graphs = device, Graphs(pool)
        self.budget = 0  # the workspace is kept for another call only up to this many bytes
        self._buffers: dict[Hashable, Tensor] = {}
        self._objects: dict[Hashable, Any] = {}

    @property
    def captured(self) -> bool:
        """Whether steps are graphs, and so may read no value on the host. A failure ends that."""
        return self.graphs.pool is not None

    def buffer(
        self,
        name: Hashable,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: Any = None,
        *,
        is_sparse: bool = False,
    ) -> Tensor:
        """Returns the buffer with this name, which starts as zeros.

        Asking for another shape, dtype or device replaces the buffer, and destroys the graphs.
        With `is_sparse`, which is for the CPU, only the parts that get written take memory.
        """
        held, device = self._buffers.get(name), device or self.device
        if held is not None:
            if (held.shape, held.dtype, held.device) == (tuple(shape), dtype, device):
                return held
            self.graphs.clear()
        with torch.inference_mode(False):  # A later call may write to it outside inference mode.
            if is_sparse:
                held = _sparse_zeros(shape, dtype)
            else:
                held = with_room(lambda: torch.zeros(tuple(shape), dtype=dtype, device=device))
        self._buffers[name] = held
        return held

    def drop(self, name: Hashable) -> None:
        """Forgets the buffer, and destroys the graphs."""
        self.graphs.clear()
        del self._buffers[name]

    def upload(self, name: Hashable, values: np.ndarray, device: Any = None) -> Tensor:
        """Copies an array into the named buffer, and returns the buffer.

        CUDA stages the data at once, so the host does not wait for the device.
        """
        source = torch.from_numpy(values)
        buffer = self.buffer(name, source.shape, source.dtype, device)
        return buffer.copy_(source, non_blocking=buffer.is_cuda)

    def shape_of(self, name: Hashable) -> tuple[int, ...] | None:
        return self._buffers[name].shape if name in self._buffers else None

    def keep(self, name: Hashable, make: Callable[[], T]) -> T:
        """Returns the object with this name, and calls `make` only the first time.

        It is meant for small objects that hold tensors of their own.
        """
        if name not in self._objects:
            with torch.inference_mode(False):
                self._objects[name] = make()
        kept: T = self._objects[name]
        return kept

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._buffers.values())

    @property
    def is_worth_keeping(self) -> bool:
        return self.captured and self.nbytes <= self.budget

    def copy_if_reused(self, *views: Tensor) -> tuple[Tensor, ...]:
        """Returns views of buffers for a caller to keep, copied if another call may reuse them."""
        return tuple(each.clone() for each in views) if self.is_worth_keeping else views

    def wipe(self) -> None:
        """Zeroes the buffers, so that none of a call's tokens, keys or values stay in them."""
        for each in self._buffers.values():
            each.zero_()


def _sparse_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The system provides each page of an anonymous mapping when it is first written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count) * dtype.itemsize, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # One write would bring in 2 MiB.
        with suppress(OSError):  # The kernel has no huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(tuple(shape))
