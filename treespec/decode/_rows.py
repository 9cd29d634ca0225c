"""Which rows of a batch of trees go through the model, and in what order."""

from functools import cached_property

import torch
from torch import Tensor


class Rows:
    """The layout of a pass's `count` rows, one request after another.

    If `count` is less than B * N the rows are packed: each request has only its `sizes` real rows,
    and filler rows follow the last request. No method reads a value on the host.
    """

    def __init__(self, sizes: Tensor, width: int, count: int) -> None:
        self.batch, self.width, self.count = len(sizes), width, count
        self.is_packed = count < self.batch * width
        if not self.is_packed:
            self.starts = torch.arange(0, count + 1, width, device=sizes.device)
            return
        self.starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))  # [B + 1]
        self.is_filler = self._indices >= self.starts[-1]

    @cached_property
    def _indices(self) -> Tensor:
        return torch.arange(self.count, device=self.starts.device)

    @cached_property
    def requests(self) -> Tensor:
        """Each row's request, ``[count]``."""
        if not self.is_packed:
            return self._indices // self.width
        return torch.searchsorted(self.starts[1:-1], self._indices, right=True)

    @cached_property
    def offsets(self) -> Tensor:
        """Each row's place in its request's tree, ``[count]``."""
        if not self.is_packed:
            return self._indices % self.width
        return (self._indices - self.starts[self.requests]).clamp_(max=self.width - 1)

    def pack(self, values: Tensor) -> Tensor:
        """``[B, N, ...]`` to ``[count, ...]``."""
        return values[self.requests, self.offsets] if self.is_packed else values.flatten(0, 1)

    def unpack(self, values: Tensor) -> Tensor:
        """``[count, ...]`` to ``[B, N, ...]``. A row that did not run gets an arbitrary value."""
        if not self.is_packed:
            return values.view(self.batch, self.width, *values.shape[1:])
        index = self.starts[:-1, None] + torch.arange(self.width, device=self.starts.device)
        return values[index.clamp_(max=self.count - 1).to(values.device)]
