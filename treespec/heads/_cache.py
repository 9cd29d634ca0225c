"""A head's KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._protocols import UNBOUNDED, Booleans, Integers
from treespec.decode._rows import Rows
from treespec.decode._workspace import Workspace
from treespec.targets._attention import Attention
from treespec.targets._kv import AttentionSpan, KeyValues, Pair

MakeAttention = Callable[[KeyValues, torch.dtype], Attention]


class Live(NamedTuple):
    """The slots that take part in a pass."""

    slots: Tensor  # [L]
    marks: Tensor  # [B]: 1 at those slots, and 0 elsewhere
    places: Tensor  # [B]: each slot's index among them, and any valid index for the other slots


class HeadCache:
    """A head's KV cache for a batch of slots, with the attention that reads and writes it.

    Between steps the cache holds only rows made from the target's own hidden states. It holds no
    drafted rows and no padding.
    """

    def __init__(
        self, head: Any, workspace: Workspace, batch: int, target: KeyValues | None = None
    ) -> None:
        """`target` is the target's own cache, for a head that reads it."""
        samples, reaches = (
            dict(enumerate(head.cached)),
            [AttentionSpan(each) for each in head.windows],
        )
        self.cache = KeyValues(workspace, "head", batch, samples, reaches)
        self.past = workspace.buffer("head's past", (batch,), torch.long)
        self.target, self.workspace = target, workspace
        self._live: Live | None = None
        dtype = head.cached[0][0].dtype if samples else torch.float32
        self.attention = head.attention(self.cache, dtype)

    def layers(self, indices: slice, length: int) -> list[Pair]:
        """Returns each layer's first `length` keys and values, for the slots in `indices`."""
        places = (self.cache.places[at] for at in sorted(self.cache.places))
        return [group.between(index, indices, 0, length) for group, index in places]

    def load(self, indices: slice, layers: list[Pair], length: int) -> None:
        for group, members in self.cache.members.items():
            group.load(indices, [layers[at] for at in members], range(length), None, UNBOUNDED)

    def reserve(self, ends: Integers) -> None:
        """Grows the cache to hold `ends` rows for each slot. Call it outside any CUDA graph."""
        for group in self.cache.groups:
            group.reserve(ends, 0, UNBOUNDED)
        self.attention.prepare(np.zeros_like(ends), ends >= 0, int(ends.max()), UNBOUNDED)

    @contextmanager
    def narrowed(self, is_live: Booleans) -> Iterator[Live | None]:
        """Makes the passes inside take a batch of only those slots, so that the rest cost nothing.

        It yields None if they must take every slot: in a graph, with an attention that cannot skip
        a slot, or for a head that has no cache but the target's.
        """
        can_skip = self.cache.groups and self.attention.packs and not self.workspace.captured
        if can_skip and is_live.any() and not is_live.all():
            fields = np.flatnonzero(is_live), is_live * 1, (is_live.cumsum() - 1).clip(0)
            self._live = Live(*(torch.from_numpy(each).to(self.past.device) for each in fields))
        try:
            yield self._live
        finally:
            self._live = None

    @contextmanager
    def during(self, tree: Tree, width: int, first: int = 0) -> Iterator[Any]:
        """Sets up a pass over the tree's last `width` rows, and yields its `attention_mask`.

        The tree's root has the cache index ``past + first``. So with ``first=-1``, the root is the
        last row that is already cached.
        """
        past = (self.past + first).clamp_(min=0) if first else self.past
        if self._live is not None:
            tree = Tree(tree.tokens[self._live.places], tree.parents[self._live.places])
        with self.attention.during(tree, self.rows(width), past) as mask:
            yield mask

    def rows(self, width: int) -> Rows:
        if self._live is None:
            return Rows(self.past, width, len(self.past) * width)
        return Rows(self._live.marks * width, width, len(self._live.slots) * width)
