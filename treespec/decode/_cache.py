"""A KV cache in which every request has its own length.

A pass writes each request's rows straight after that request's tokens, so no holes arise. The
buffers grow by buckets, between steps: a step never copies or moves them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._kv import compact_kv
from treespec.core._masks import attention_mask
from treespec.core._tree import Tree
from treespec.decode._devices import has_kernels
from treespec.decode._rows import Rows
from treespec.ops._layout import Layout, additive


class Buffers(NamedTuple):
    """One layer's, ``[B, KV, slots, D]``. A slot counts from the prompt's start."""

    keys: Tensor
    values: Tensor
    first: int  # the slot at index 0

    def between(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        held = slice(start - self.first, end - self.first)
        return self.keys[:, :, held], self.values[:, :, held]


class LayerGroup:
    """The layers that share a window and a device, and so their slots and masks."""

    def __init__(
        self,
        layers: list[Buffers],
        window: int | None,
        kept: int | None,
        padding: Tensor | None,
        *,
        chunked: bool = False,
    ) -> None:
        """`kept` is how many tokens must stay as the window slides, or None for all of them.
        `padding`, ``[B, T]``, is True at the prompt's hidden slots. If `chunked`, a row sees only
        its own chunk of `window` slots, and no tree may reach into the next.
        """
        self.layers, self.window, self.kept, self._padding = layers, window, kept, padding
        self.device, self.dtype = layers[0].keys.device, layers[0].keys.dtype
        self.chunked = chunked and window is not None
        if self.chunked:  # Chunks count from a request's first token.
            none = torch.zeros(len(layers[0].keys), dtype=torch.long)
            self._origins = (none if padding is None else padding.cumprod(1).sum(1)).to(self.device)
            self._host_origins: list[int] = self._origins.tolist()
        self._describe()

    def _describe(self) -> None:
        keys, _, self.first = self.layers[0]
        self.capacity = keys.shape[2]
        self.hidden: Tensor | None = None  # [B, capacity]
        self._key_mask: Tensor | None = None
        self._first_real = keys.new_zeros(len(keys), dtype=torch.long)
        if self._padding is not None and (padding := self._padding[:, self.first :]).any():
            spare = self.capacity - padding.shape[1]
            self.hidden = torch.nn.functional.pad(padding.to(self.device), (0, spare))
            self._first_real = self.hidden.cumprod(1).sum(1)
            if (self.hidden.sum(1) > self._first_real).any():
                self._key_mask = additive(self.hidden, self.dtype)

    def oldest_kept(self, length: int) -> int:
        return 0 if self.kept is None else max(0, length - self.kept)

    def left_in_chunk(self, lengths: list[int]) -> list[int]:
        """The slots from each root to the end of its chunk."""
        assert self.window is not None
        pairs = zip(lengths, self._host_origins, strict=True)
        return [self.window - (length - origin) % self.window for length, origin in pairs]

    def _chunk_starts(self, past: Tensor) -> Tensor:
        past = past.to(self.device)
        return past - (past - self._origins) % (self.window or 1)

    def reserve(self, lengths: list[int], end: int, spare: int, limit: int) -> bool:
        """Makes room for the slots before `end`. Returns whether the buffers have moved."""
        if end <= self.first + self.capacity:
            return False
        # A finished request counts too: its cache may yet be caught up and handed back.
        first, used = max(self.first, self.oldest_kept(min(lengths))), max(lengths)
        capacity = max(end, min(limit, end + max(spare, (end - first) // 8))) - first
        for index, old in enumerate(self.layers):
            # Zeros, because a model's own attention multiplies even hidden values.
            pads = 0, 0, 0, capacity - (used - first)
            keys, values = (
                torch.nn.functional.pad(each, pads).contiguous()
                for each in old.between(first, used)
            )
            self.layers[index] = Buffers(keys, values, first)
        self._describe()
        return True

    def places(self, rows: Rows, past: Tensor) -> tuple[Tensor, slice, Tensor]:
        """The index of each row's key in a buffer. Filler goes to a last, unread slot."""
        slots = (past - self.first)[rows.requests] + rows.offsets
        if rows.is_packed:
            slots.masked_fill_(rows.is_filler, self.capacity - 1)
        return rows.requests.to(self.device), slice(None), slots.to(self.device)

    def layout(self, tree: Tree, rows: Rows, past: Tensor) -> Layout:
        """For `tree_attention`."""
        tree_mask = attention_mask(tree, dtype=self.dtype, window=self.window)
        depths, tree_mask = (
            each[:, -rows.width :].contiguous() for each in (tree.depths, tree_mask)
        )
        first = self._first_real
        if self.chunked:
            first = first.maximum(self._chunk_starts(past) - self.first)
        starts, past, depths, tree_mask = (
            each.to(self.device) for each in (rows.starts, past - self.first, depths, tree_mask)
        )
        return Layout(starts, past, first, depths, tree_mask, self._key_mask, self.window)

    def dense_mask(self, tree: Tree, past: Tensor, span: range, dtype: torch.dtype) -> Tensor:
        """``[B, 1, N, slots]`` over that span of slots, for a model's own attention."""
        # A finished request may lie outside the span. Its rows mean nothing.
        roots = (past - span.start).clamp_(0, len(span) - tree.width)
        mask: Tensor = attention_mask(
            tree, roots, length=len(span), dtype=dtype, window=self.window
        ).to(self.device)
        # transformers counts a window in slots, padding included, so padding is hidden afterwards.
        if self.hidden is not None:
            hidden = self.hidden[:, None, span.start - self.first : span.stop - self.first]
            mask.masked_fill_(hidden, torch.finfo(dtype).min)
        if self.chunked:
            slots = torch.arange(span.start, span.stop, device=self.device)
            mask.masked_fill_(
                slots < self._chunk_starts(past)[:, None, None], torch.finfo(dtype).min
            )
        return mask[:, None]

    def commit(self, accepted: Accepted, past: Tensor) -> None:
        buffers = [each for layer in self.layers for each in (layer.keys, layer.values)]
        if past.device == self.device and has_kernels(self.device):
            compact_kv(buffers, accepted, past - self.first)
            return
        order = torch.arange(accepted.width, device=past.device)
        sources = self._index(past, accepted.rows.maximum(order))
        targets = self._index(past, order)
        for buffer in buffers:
            buffer[targets] = buffer[sources]

    def clear_after(self, lengths: list[int]) -> None:
        for layer in self.layers:
            for request, length in enumerate(lengths):
                for buffer in layer.keys, layer.values:
                    with torch.inference_mode(buffer.is_inference()):
                        buffer[request, :, length - self.first :] = 0

    def written(self, past: Tensor, width: int) -> list[Tensor]:
        index = self._index(past, torch.arange(width, device=past.device))
        return [each[index] for layer in self.layers for each in (layer.keys, layer.values)]

    def _index(self, past: Tensor, rows: Tensor) -> tuple[Tensor, slice, Tensor]:
        requests = torch.arange(len(past), device=self.device)[:, None]
        return requests, slice(None), (past[:, None] - self.first + rows).to(self.device)
