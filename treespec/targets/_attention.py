"""Two ways for a model's layers to attend over the slots' KV cache.

Each is a transformers `Cache`, and is passed to the model as its cache. Neither changes the model
or its config, so other threads can use the model meanwhile.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from threading import local
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache, DynamicLayer

from treespec.core._tree import Tree
from treespec.cpu import _kernels
from treespec.decode._protocols import Booleans, Integers
from treespec.decode._rows import Rows
from treespec.ops._backends import attend
from treespec.ops._layout import Layout, Scoring
from treespec.targets._kv import KeyValues, LayerBuffers, LayerGroup
from treespec.targets._transformers import attention_name, with_attention
from treespec.targets._twin import Change
from treespec.targets.recurrent._passes import select_state

# Takes a layer's index and its ``[B, H, N, D]`` queries, keys and values. Returns ``[B, N, H, D]``.
Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]


class Attention(Cache):
    packs: ClassVar[bool]

    def __init__(self, cache: KeyValues, dtype: torch.dtype) -> None:
        super().__init__(layers=[_PlaceholderLayer(window) for window in cache.windows])
        self.groups, self.mask_dtype = cache.groups, dtype
        self.members = {
            layer: (self.groups.index(group), index)
            for layer, (group, index) in cache.places.items()
        }
        # Maps a layer that shares another's KV cache to the layer whose keys it reads.
        self.sources: dict[int, int] = {}
        self.length: Any = 0  # the cache length that is reported to the model

    def prepare(self, past: Integers, live: Booleans, width: int, limit: int) -> Hashable:
        """Prepares a pass, outside any graph. Returns the Python values that a graph would fix."""

    def during(self, tree: Tree, rows: Rows, past: Tensor) -> Any:
        """Returns a context for one pass, which yields the `attention_mask` to give the model.

        If `rows` is narrower than the tree, the tree's earlier rows are cached already.
        """
        raise NotImplementedError

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length

    def has_previous_state(self, layer_idx: Any = None, state_idx: Any = None) -> bool:
        """Always False, so recurrent layers take their prefill path (`recurrent/_passes.py`)."""
        return False

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        return None

    get_recurrent_state = get_conv_state

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        select_state(layer_idx, state_idx)
        return conv_states

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        return recurrent_states

    def place(self, width: int, rows: Rows, past: Tensor) -> None:
        """Sets where `write` puts this pass's rows, which are the last rows of trees of `width`."""
        self._rows, self._first = rows, past if width == rows.width else past + (width - rows.width)
        vars(self).pop("places", None)

    @cached_property
    def places(self) -> list[Any]:
        """For each layer group, the buffer index at which this pass's keys and values go."""
        return [group.places(self._rows, self._first) for group in self.groups]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> LayerBuffers:
        group, index = self.members[layer]
        buffers = self.groups[group].layers[index]
        for buffer, states in (buffers.keys, keys), (buffers.values, values):
            buffer[self.places[group]] = _by_row(states).to(buffer.dtype)
        return buffers


class OwnAttention(Attention):
    """The model's own attention, with a dense mask. Every request takes N rows."""

    packs = False
    spans: tuple[range, ...] = ()  # by group: the part of its buffers that a pass attends over

    def prepare(self, past: Integers, live: Booleans, width: int, limit: int) -> Hashable:
        def span(group: LayerGroup) -> range:
            roots = (past - group.origins)[live]
            first, end = int(roots.min()), int(roots.max()) + width
            # A graph needs a fixed span. Keep it within the position limit where possible, since
            # some models fail with more keys than they have positions.
            if group.workspace.captured:
                return range(min(group.capacity, limit) if end <= limit else group.capacity)
            return range(max(0, first + 1 - (group.window or first + 1)), end)

        self.spans = tuple(map(span, self.groups))
        return self.spans

    @contextmanager
    def during(self, tree: Tree, rows: Rows, past: Tensor) -> Iterator[Any]:
        self.place(tree.width, rows, past)
        # torch.compile cannot trace the first read of a cached property.
        _ = self.places
        # Groups with the same window have the same span, and share one mask.
        pairs = reversed(list(zip(self.groups, self.spans, strict=True)))
        kinds = {_layer_type(group): (group, span) for group, span in pairs}
        masks = {
            kind: group.dense_mask(tree, past, span, self.mask_dtype)[:, :, -rows.width :]
            for kind, (group, span) in kinds.items()
        }
        yield masks if len(masks) > 1 else next(iter(masks.values()), None)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        span = self.spans[self.members[layer_idx][0]]
        keys, values, _ = self.write(layer_idx, key_states, value_states)
        return keys[:, :, span.start : span.stop], values[:, :, span.start : span.stop]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        span = self.spans[self.members[layer_idx][0]]
        return len(span), span.start


class TreeAttention(Attention):
    """`tree_attention` in place of the model's attention function."""

    packs = True

    @contextmanager
    def during(self, tree: Tree, rows: Rows, past: Tensor) -> Iterator[Any]:
        self.place(tree.width, rows, past)
        self.layouts = [self.layout(group, tree, rows, past) for group in self.groups]
        device = self.groups[0].device if self.groups else past.device
        with intercepted(self._attend, self.mask_dtype, device) as mask:
            yield mask

    def layout(self, group: LayerGroup, tree: Tree, rows: Rows, past: Tensor) -> Layout:
        return group.layout(tree, rows, past)

    def cached(self, layer: int) -> tuple[Tensor, Tensor, Layout]:
        """Returns the key and value buffers that a layer reads, and this pass's layout in them."""
        group, index = self.members[self.sources.get(layer, layer)]
        keys, values, _ = self.groups[group].layers[index]
        return keys, values, self.layouts[group]

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values, layout = self.cached(layer)
        new = () if layer in self.sources else (key, value)
        if _kernels.can_replace_torch():
            out = _kernels.attend(query, keys, values, layout, scoring, *new)
            if out is not None:
                return out
        if new:
            self.write(layer, key, value)
        rows = _by_row(query).to(keys.dtype)  # Autocast may have changed the dtype.
        out = attend(rows, keys, values, layout, scoring)
        return out.view(len(query), -1, *out.shape[1:])

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def _layer_type(group: LayerGroup) -> str:
    if group.chunked:
        return "chunked_attention"
    return "sliding_attention" if group.window else "full_attention"


class _PlaceholderLayer(DynamicLayer):
    record_past = False

    def __init__(self, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized, self.is_sliding = True, window is not None


class _CurrentAttention(local):
    attend: Attend | None = None


_thread = _CurrentAttention()


@contextmanager
def intercepted(attend: Attend, dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """Yields a marker mask. A twin's layer that gets it in this thread attends through `attend`."""
    outer, _thread.attend = _thread.attend, attend
    try:
        # The mask has no key columns, so a layer that computes attention by itself fails loudly.
        yield torch.empty(1, 1, 1, 0, dtype=dtype, device=device)
    finally:
        _thread.attend = outer


def with_tree_attention() -> Change:
    """Changes a twin's layers to look their attention up under a name of ours."""
    copies: dict[int, Any] = {}

    def change(module: Any) -> dict[str, Any]:
        if not vars(module).keys() >= {"layer_idx", "config"}:
            return {}
        if id(config := module.config) not in copies:
            name = f"treespec_{'sdpa' if attention_name(config) == 'sdpa' else 'eager'}"
            copies[id(config)] = with_attention(config, name)
        return {"config": copies[id(config)]}

    return change


def _attention_function(
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    if attention_mask is None or attention_mask.shape[-1]:
        raise ValueError("tree attention takes no mask but its own")
    if options.get("position_bias") is not None:
        raise ValueError("tree attention takes no position bias")
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    # transformers' sdpa function applies neither a softcap nor sinks.
    extras = (options.get("softcap"), options.get("s_aux")) if is_eager else (None, None)
    run = _opaque_attend if torch.compiler.is_compiling() else _attend
    return run(module.layer_idx, query, key, value, scale, *extras), None


def _attend(
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if _thread.attend is None:
        raise ValueError("tree attention runs only in the thread that began the pass")
    return _thread.attend(layer, query, key, value, Scoring(scale, softcap, sinks))


# As a custom op, attention hides the KV buffers from torch.compile, which then need not recompile
# when they move. The compiler's own CUDA graphs would freeze the buffers' addresses, so the op is
# tagged as unsafe for them. torch has that tag from 2.8 on.
_unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
_tags: dict[str, Any] = {} if _unsafe is None else {"tags": (_unsafe,)}
_opaque_attend = torch.library.custom_op(
    "treespec::_attend_in_pass", _attend, mutates_args=(), **_tags
)


@_opaque_attend.register_fake
def _(layer: int, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    batch, heads, rows, _ = query.shape
    return query.new_empty(batch, rows, heads, value.shape[-1])


AttentionInterface.register("treespec_sdpa", partial(_attention_function, False))
AttentionInterface.register("treespec_eager", partial(_attention_function, True))


def _by_row(states: Tensor) -> Tensor:
    """``[B, H, N, D]`` to ``[B * N, H, D]``."""
    return states.transpose(1, 2).flatten(0, 1)
