"""A head's KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from treespec.core._tree import Tree
from treespec.decode._rows import Rows
from treespec.modeling._attention import Attention
from treespec.modeling._cache import BorrowedCache

SPARE_SLOTS = 1024  # Each time the cache grows, every graph must be captured again.
MakeAttention = Callable[[BorrowedCache, torch.dtype, bool], Attention]


class Context:
    """Between steps it holds only rows made from the target's own states, and no padding."""

    def __init__(
        self,
        layers: list[tuple[Tensor, Tensor]],
        windows: list[int | None],
        past: Tensor,
        attention: MakeAttention,
        *,
        captured: bool,
        target: BorrowedCache | None,
    ) -> None:
        """`layers` has keys and values, ``[B, KV, slots, D]``, of which `past` slots are filled."""
        source = DynamicCache()
        for index, (keys, values) in enumerate(layers):
            source.update(keys, values, index)
        self.cache, self.past = BorrowedCache(source, source.get_seq_length(), windows), past
        self.captured, self.target = captured, target
        self.cache.release_source()
        dtype = layers[0][0].dtype if layers else torch.float32
        self.attention = attention(self.cache, dtype, captured)

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return [group.layers[index][:2] for group, index in self.cache.places.values()]

    def reserve(self, rows: int) -> bool:
        """Makes room for that many more, outside any graph. Returns whether graphs are stale."""
        lengths, unbounded = self.past.tolist(), 2**62
        end = max(lengths) + rows
        moved = [each.reserve(lengths, end, SPARE_SLOTS, unbounded) for each in self.cache.groups]
        return self.attention.prepare([0, max(lengths)], rows, unbounded) or any(moved)

    @contextmanager
    def during(self, tree: Tree, width: int, first: int = 0) -> Iterator[Any]:
        """For a pass over the tree's last `width` rows, whose root is `first` slots after the
        cached ones. Gives the layers' `attention_mask`.
        """
        past = (self.past + first).clamp_(min=0) if first else self.past
        with self.attention.during(tree, self.rows(width), past) as mask:
            yield mask

    def rows(self, width: int) -> Rows:
        return Rows(self.past, width, len(self.past) * width)
