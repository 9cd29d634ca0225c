"""A KV cache in which every slot has its own length.

A pass writes each request's rows directly after that request's tokens, so there are no holes.
Buffers grow, and sliding windows shift in place, only between steps. A step itself never copies or
moves the buffers.

All slots have the capacity that the longest text needs. When slots are filled one by one on a CPU,
the buffers are sparse, so each slot takes memory only as far as it has been written.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._kv import compact_kv
from treespec.core._masks import attention_mask
from treespec.core._tree import Tree
from treespec.decode._devices import kernel_problem
from treespec.decode._protocols import UNBOUNDED, Integers
from treespec.decode._rows import Rows
from treespec.decode._workspace import Workspace
from treespec.ops._layout import Layout, additive

SPARE = 128  # the spare capacity, in tokens, that a buffer gets when it grows
# With CUDA graphs a buffer grows in larger steps, since growing forces every graph to be
# recaptured.
SPARE_CAPTURED, BUCKET = 1024, 256
# A cache that takes less than this share of its workspace's budget is rounded up to a power of two,
# so that calls of different lengths share it and its graphs.
ROOMY_SHARE = 1 / 4
IDLE_BYTES = 2**24  # A group keeps this much beyond twice its need, as shrinking takes time.
Pair = tuple[Tensor, Tensor]  # keys and values


class LayerBuffers(NamedTuple):
    """One layer's keys and values, each ``[B, KV, capacity, D]``."""

    keys: Tensor
    values: Tensor
    origins: Integers  # per slot: the index in its text of the token at buffer index 0


class AttentionSpan(NamedTuple):
    """Which tokens a layer's rows see, and which its cache must hold."""

    window: int | None = None
    kept: int | None = None  # how many recent tokens the cache must keep, or None for all
    chunked: bool = False  # A row sees only its own chunk of `window` tokens.


class LayerGroup:
    """Layers with the same `AttentionSpan` and device. They share their indices and masks."""

    def __init__(
        self,
        workspace: Workspace,
        name: Hashable,
        batch: int,
        samples: list[Pair],
        reach: AttentionSpan,
    ) -> None:
        """`samples` give each layer's sizes, dtype and device."""
        self.workspace, self.name = workspace, name
        self.window, self.kept, self.chunked = reach
        self.device, self.dtype = samples[0][0].device, samples[0][0].dtype
        self.origins, self.capacity = np.zeros(batch, np.int64), 0
        self._written: Integers | None = None  # if sparse: per slot, the end of what takes memory
        self._token_bytes = batch * sum(
            each.shape[1] * each.shape[3] * each.itemsize for pair in samples for each in pair
        )
        empty = ([t.new_empty(batch, t.shape[1], 0, t.shape[3]) for t in pair] for pair in samples)
        self.layers = [LayerBuffers(keys, values, self.origins) for keys, values in empty]
        self._is_padding = np.zeros((batch, 0), bool)  # [B, capacity]
        self._left_padding = np.zeros(batch, np.int64)  # Chunks count from the first real token.

    def load(
        self,
        indices: slice,
        layers: Iterable[Pair],
        held: range,
        padding: np.ndarray | None,
        max_tokens: int,
    ) -> None:
        """Overwrites those slots with `layers`, the keys and values of the tokens in `held`.

        Nothing remains of the slots' earlier requests. `padding`, ``[n, T]``, is True at the
        prompts' masked tokens. No text will have more than `max_tokens` tokens.
        """
        is_part = len(self.origins[indices]) < len(self.origins)
        if self._written is None and is_part and self._may_be_sparse():
            self._written = np.full_like(self.origins, self.capacity)
        if len(held) >= self.capacity:
            self._plan_capacity(len(held) + 1, max_tokens)
        self.origins = self.origins.copy()
        self.origins[indices] = held.start
        stale = self._written_end(indices)
        # Copy layer by layer, so that the source can free each layer before the next one grows.
        for index, pair in enumerate(layers):
            self._grow(index)
            for buffer, source in zip(self.layers[index][:2], pair, strict=True):
                buffer[indices, :, : len(held)] = source[:, :, : len(held)]
                buffer[indices, :, len(held) : stale] = buffer[indices, :, -1] = 0
            self.layers[index] = self.layers[index]._replace(origins=self.origins)
        if self._written is not None:
            self._written[indices] = max(stale, len(held))
        self._is_padding[indices], self._left_padding[indices] = False, 0
        if padding is not None:
            hidden = padding[:, held.start : held.stop]
            self._is_padding[indices, : hidden.shape[1]] = hidden
            self._left_padding[indices] = padding.cumprod(1).sum(1)
        self._upload_bounds()

    def _may_be_sparse(self) -> bool:
        return self.device.type == "cpu" and not self.workspace.captured

    def _written_end(self, indices: slice | int) -> int:
        """Returns an index from which on those slots hold zeros, but for the filler rows' index."""
        return self.capacity if self._written is None else int(self._written[indices].max())

    def is_oversized(self, lengths: Integers) -> bool:
        """Whether the buffers take much more memory than texts of these lengths need."""
        needs, slots = np.maximum(0, lengths - self.origins) + SPARE, len(lengths)
        if self._written is None:
            taken, needed = float(self.capacity), float(needs.max())
        else:
            taken, needed = self._written.sum() / slots, needs.sum() / slots
        if self.workspace.captured:  # A new size costs all the graphs.
            needed += SPARE_CAPTURED
        kept = max(IDLE_BYTES, ROOMY_SHARE * self.workspace.budget * self.workspace.captured)
        return bool((taken - 2 * needed) * self._token_bytes > kept)

    def shrink(self, lengths: Integers, max_tokens: int) -> None:
        """Moves each slot's tokens up to `lengths` into new buffers. A length of 0 empties it."""
        self.origins = self.origins * (lengths > 0)
        self._is_padding[lengths == 0], self._left_padding[lengths == 0] = False, 0
        held = lengths - self.origins
        for index in range(len(self.layers)):
            for part in "keys", "values":
                self.workspace.drop((self.name, index, part))
        self._is_padding = self._is_padding[:, : held.max()]
        self._plan_capacity(int(held.max()) + 1, max_tokens)
        if self._written is not None:
            self._written = held
        for index, layer in enumerate(self.layers):
            keys, values = (each[:, :, : held.max()] for each in layer[:2])
            self.layers[index] = LayerBuffers(keys, values, self.origins)
            self._grow(index)
        self._upload_bounds()

    def between(self, index: int, indices: slice, start: int, end: int) -> Pair:
        """Returns layer `index`'s keys and values for tokens `start` to `end` of those slots.

        They are views if those slots have the same origin, and copies otherwise.
        """
        keys, values, origins = self.layers[index]
        if (origins[indices] == (first := int(origins[indices][0]))).all():
            held = indices, slice(None), slice(start - first, end - first)
            return keys[held], values[held]
        places = torch.from_numpy(np.arange(start, end) - origins[indices, None])[:, None, :, None]
        places = places.to(self.device)
        return keys[indices].take_along_dim(places, 2), values[indices].take_along_dim(places, 2)

    def oldest_kept(self, length: Integers | int) -> Integers:
        """Returns the index of the oldest token that must stay cached for a text of `length`."""
        return np.asarray(np.maximum(0, length - (UNBOUNDED if self.kept is None else self.kept)))

    def left_in_chunk(self, past: Integers) -> Integers:
        """Returns the number of tokens from each root to the end of its attention chunk."""
        assert self.window is not None
        return self.window - (past - self._left_padding) % self.window

    def reserve(self, ends: Integers, floors: Integers | int, max_tokens: int) -> None:
        """Makes room for each slot's tokens up to `ends`, by sliding the window or by growing.

        A slot may later be rolled back to the length in `floors`, so the keys for that length stay.
        """
        if max((ends - self.origins).tolist()) > self.capacity:
            self._make_room(ends, floors, max_tokens)
        if self._written is not None:
            np.maximum(self._written, ends - self.origins, out=self._written)

    def _make_room(self, ends: Integers, floors: Integers | int, max_tokens: int) -> None:
        origins = np.maximum(self.origins, self.oldest_kept(floors))
        if (needed := int((ends - origins).max())) + SPARE // 2 > self.capacity:
            self._plan_capacity(needed, max_tokens)
        shifts = origins - self.origins
        order = (np.arange(self.capacity) + shifts[:, None]) % self.capacity
        for index in range(len(self.layers)):
            self._grow(index)
            if shifts.any():
                self._slide(index, torch.from_numpy(order).to(self.device), origins)
        self._is_padding = np.take_along_axis(self._is_padding, order, 1) & (
            order >= shifts[:, None]
        )
        if self._written is not None and shifts.any():
            self._written[:] = self.capacity
        self.origins = origins
        self._upload_bounds()

    def _plan_capacity(self, needed: int, max_tokens: int) -> None:
        captured = self.workspace.captured
        spare, bucket = (SPARE_CAPTURED, BUCKET) if captured else (SPARE, 1)
        wanted = max(needed, min(max_tokens, needed + max(spare, needed // 8)))
        roomy = 1 << (max(wanted, spare) - 1).bit_length()
        if captured and roomy * self._token_bytes <= ROOMY_SHARE * self.workspace.budget:
            wanted = roomy
        # An earlier call may have left larger buffers, with graphs over them.
        left = self.workspace.shape_of((self.name, 0, "keys"))
        self.capacity = max(-(-wanted // bucket) * bucket, left[2] if left else 0)
        self._is_padding = np.pad(
            self._is_padding, ((0, 0), (0, self.capacity - self._is_padding.shape[1]))
        )

    def _grow(self, index: int) -> None:
        """Grows layer `index` to the planned capacity.

        The new space holds zeros, not arbitrary bits, since a model's own attention multiplies even
        masked values by their weights.
        """
        old, grown = self.layers[index], {}
        for part, held in ("keys", old.keys), ("values", old.values):
            shape = *held.shape[:2], self.capacity, held.shape[3]
            name, is_sparse = (self.name, index, part), self._written is not None
            buffer = self.workspace.buffer(
                name, shape, held.dtype, self.device, is_sparse=is_sparse
            )
            if buffer is held:
                continue
            grown[part] = buffer
            if self._written is None:
                buffer[:, :, : held.shape[2]] = held
            else:
                for slot, end in enumerate(np.minimum(self._written, held.shape[2]).tolist()):
                    buffer[slot, :, :end] = held[slot, :, :end]
        self.layers[index] = old._replace(**grown)  # type: ignore[arg-type]

    def _slide(self, index: int, order: Tensor, origins: Integers) -> None:
        layer = self.layers[index]
        moved = [each.take_along_dim(order[:, None, :, None], 2) for each in layer[:2]]

        def write() -> None:
            keys, values = layer.keys.copy_(moved[0]), layer.values.copy_(moved[1])
            self.layers[index] = LayerBuffers(keys, values, origins)

        try:
            write()
        except BaseException:  # Ctrl-C must not leave a layer half moved.
            write()
            raise

    def _upload_bounds(self) -> None:
        """Copies the origins and the padding to the device."""
        first_real, workspace = self._is_padding.cumprod(1).sum(1), self.workspace
        bounds = np.stack([self.origins, first_real, self._left_padding])
        self._origins: Tensor
        self._origins, self._first_real, self._first_chunk = workspace.upload(
            (self.name, "bounds"), bounds
        )
        self.hidden = workspace.upload((self.name, "hidden"), self._is_padding, self.device)
        self.key_mask: Tensor | None = None  # needed only for gaps inside a prompt
        if (self._is_padding.sum(1) > first_real).any():
            mask = workspace.buffer((self.name, "gaps"), self.hidden.shape, self.dtype, self.device)
            self.key_mask = mask.copy_(additive(self.hidden, self.dtype))

    def indices(self, past: Tensor) -> Tensor:
        """Returns the buffer index of each slot's root."""
        return past - self._origins

    def _chunk_starts(self, past: Tensor) -> Tensor:
        return self.indices(past - (past - self._first_chunk) % (self.window or 1))

    def places(self, rows: Rows, past: Tensor) -> tuple[Tensor, slice, Tensor]:
        """Returns the index at which each row's key and value are written in a buffer.

        Filler rows write to the buffer's last index, which is never read.
        """
        places = self.indices(past)[rows.requests] + rows.offsets
        if rows.is_packed:
            places.masked_fill_(rows.is_filler, self.capacity - 1)
        return rows.requests.to(self.device), slice(None), places.to(self.device)

    def layout(self, tree: Tree, rows: Rows, past: Tensor) -> Layout:
        """Returns the `Layout` that `tree_attention` needs for this pass."""
        tree_mask = attention_mask(tree, dtype=self.dtype, window=self.window)
        depths, first = tree.depths, self._first_real
        if rows.width < tree.width:
            depths, tree_mask = (t[:, -rows.width :].contiguous() for t in (depths, tree_mask))
        if self.chunked:
            first = first.maximum(self._chunk_starts(past))
        arrays = [rows.starts, self.indices(past), first, depths, tree_mask]
        if past.device != self.device:
            arrays = [each.to(self.device) for each in arrays]
        starts, past, first, depths, tree_mask = arrays
        return Layout(starts, past, first, depths, tree_mask, self.key_mask, self.window)

    def host_layout(self, tree: Tree, starts: Any, past: Integers, new: int) -> Layout:
        """As `layout`, for the last `new` rows of NumPy trees, without torch's overhead.

        Its arrays are partly NumPy's, so only a `Program` takes it. It knows nothing of chunks.
        """
        roots: Any = past - self.origins
        depths, mask = tree.depths[:, -new:].copy(), attention_mask(tree, window=self.window)
        return Layout(
            starts, roots, self._first_real, depths, mask[:, -new:], self.key_mask, self.window
        )

    def dense_mask(self, tree: Tree, past: Tensor, span: range, dtype: torch.dtype) -> Tensor:
        """Returns a ``[B, 1, N, len(span)]`` mask over `span`, for the model's own attention."""
        # A free slot's root may lie outside the span. Its outputs are unused, so clamping is safe.
        roots = (self.indices(past) - span.start).clamp_(0, len(span) - tree.width)
        mask: Tensor = attention_mask(
            tree, roots, length=len(span), dtype=dtype, window=self.window
        ).to(self.device)
        # transformers counts padding as part of a window, so padding is hidden afterwards.
        hidden = self.hidden[:, span.start : span.stop]
        if self.chunked:
            places = torch.arange(span.start, span.stop, device=self.device)
            hidden = hidden | (places < self._chunk_starts(past).to(self.device)[:, None])
        return mask.masked_fill_(hidden[:, None], torch.finfo(dtype).min)[:, None]

    def commit(self, accepted: Accepted, past: Tensor) -> None:
        buffers = [each for layer in self.layers for each in layer[:2]]
        if past.device == self.device and not kernel_problem(self.device):
            compact_kv(buffers, accepted, self.indices(past), batch_axis=0)
            return
        order = torch.arange(accepted.width, device=past.device)
        sources = self._index(past, accepted.rows.maximum(order))
        targets = self._index(past, order)
        for buffer in buffers:
            buffer[targets] = buffer[sources]

    def clear_after(self, past: Integers) -> None:
        for slot, end in enumerate((past - self.origins).tolist()):
            for buffer in (each for layer in self.layers for each in layer[:2]):
                buffer[slot, :, end : self._written_end(slot)] = 0

    def written(self, past: Tensor, width: int) -> list[Tensor]:
        index = self._index(past, torch.arange(width, device=past.device))
        return [each[index] for layer in self.layers for each in layer[:2]]

    def _index(self, past: Tensor, rows: Tensor) -> tuple[Tensor, slice, Tensor]:
        slots = torch.arange(len(past), device=self.device)[:, None]
        return slots, slice(None), (self.indices(past)[:, None] + rows).to(self.device)


class KeyValues:
    """A model's whole KV cache, with its layers divided into `LayerGroup`s."""

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        batch: int,
        samples: dict[int, Pair],
        reaches: list[AttentionSpan],
    ) -> None:
        """`samples` covers the layers that cache their own keys, and `reaches` every layer."""
        self.windows = [each.window for each in reaches]
        members: dict[tuple[AttentionSpan, torch.device], list[int]] = {}
        for layer, (keys, _) in samples.items():
            members.setdefault((reaches[layer], keys.device), []).append(layer)
        # `members` maps a group to its layers, and `places` a layer to its group and index there.
        self.members = {
            LayerGroup(
                workspace, (name, *kind), batch, [samples[at] for at in layer_ids], kind[0]
            ): layer_ids
            for kind, layer_ids in members.items()
        }
        self.groups = list(self.members)
        self.places = {
            layer: (group, index)
            for group, layer_ids in self.members.items()
            for index, layer in enumerate(layer_ids)
        }

    def trim(self, lengths: Integers, max_tokens: int) -> bool:
        """Gives memory back if much of it is unused, and returns whether it did.

        Each slot then has only its first `lengths` tokens. Call it between steps.
        """
        if not any(each.is_oversized(lengths) for each in self.groups):
            return False
        for group in self.groups:
            group.shrink(lengths, max_tokens)
        return True
