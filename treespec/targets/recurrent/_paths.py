"""The trees of one pass, as a recurrent layer needs them."""

import torch
from torch import Tensor

from treespec.core._masks import attention_mask
from treespec.core._tree import Tree
from treespec.decode._rows import Rows


class Paths:
    def __init__(self, tree: Tree, rows: Rows, slots: slice, device: torch.device) -> None:
        """B counts only the `slots`, outside which no request may have rows."""
        self.rows, self.slots, self.parents = rows, slots, tree.parents[slots].to(device)
        self.requests = torch.arange(len(self.parents), device=device)
        # [B, N, N]: True at [b, i, j] if row j is row i or one of its ancestors.
        self.ancestors: Tensor = attention_mask(tree, dtype=torch.bool)[slots].to(device)
        self._windows: dict[int, Tensor] = {}

    def by_request(self, values: Tensor) -> Tensor:
        """Unpacks the model's two leading axes to ``[B, N]``, and converts to float32."""
        return self.rows.unpack(values.flatten(0, 1))[self.slots].float()

    def by_row(self, values: Tensor, like: Tensor) -> Tensor:
        """Packs ``[B, N, ...]`` back into the two leading axes of `like`."""
        if len(values) == self.rows.batch:
            packed = self.rows.pack(values)
        else:  # Filler rows count as the last slot's.
            requests = (self.rows.requests - self.slots.start).clamp_(max=len(values) - 1)
            packed = values[requests, self.rows.offsets]
        return packed.contiguous().view(*like.shape[:2], *values.shape[2:])

    def windows(self, size: int) -> Tensor:
        """Returns the convolution windows, ``[B, size + N, size]``.

        Take a sequence of `size` cached inputs followed by the tree's rows. Each entry's window
        holds the indices in that sequence of the last `size` inputs on its path, oldest first.
        """
        if size not in self._windows:
            batch, width = self.parents.shape
            index = torch.arange(size + width, device=self.parents.device).expand(batch, -1)
            previous = torch.cat([index[:, : size + 1] - 1, size + self.parents[:, 1:]], 1)
            previous, columns = previous.clamp_(min=0), [index]
            while len(columns) < size:
                columns.insert(0, previous.gather(1, columns[0]))
            self._windows[size] = torch.stack(columns, 2)
        return self._windows[size]
