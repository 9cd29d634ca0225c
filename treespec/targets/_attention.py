"""Two ways for a model's layers to attend over the ragged cache. Each poses as the model's cache.

Neither changes the model or its config, so other threads can use it meanwhile.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from threading import local
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from treespec.core._tree import Tree
from treespec.cpu import _kernels
from treespec.decode._protocols import Booleans, Integers
from treespec.decode._rows import Rows
from treespec.ops._backends import attend
from treespec.ops._layout import Layout, Scoring
from treespec.targets._kv import Buffers, KeyValues, LayerGroup
from treespec.targets.recurrent._swapping import name_state

# From a layer's index, and its ``[B, H, N, D]`` queries, keys and values, to ``[B, N, H, D]``.
Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]


class Attention(Cache):
    packs: ClassVar[bool]

    def __init__(self, cache: KeyValues, dtype: torch.dtype, captured: bool) -> None:
        super().__init__(layers=[_Layer(window) for window in cache.windows])
        self.groups, self.mask_dtype, self.captured = cache.groups, dtype, captured
        self.members = {
            layer: (self.groups.index(group), index)
            for layer, (group, index) in cache.places.items()
        }
        self.sources: dict[int, int] = {}  # by layer that shares KV: whose keys it reads
        self.length: Any = 0  # what the model is told that the cache holds

    def prepare(self, past: Integers, live: Booleans, width: int, limit: int) -> Hashable:
        """Comes outside any graph. Returns the Python values that the pass's kernels depend on."""

    def during(self, tree: Tree, rows: Rows, past: Tensor) -> Any:
        """A context for one pass, which gives the model's `attention_mask`.

        If `rows` is narrower than the tree, the tree's earlier rows are cached already.
        """
        raise NotImplementedError

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length

    def has_previous_state(self, layer_idx: Any = None, state_idx: Any = None) -> bool:
        """Recurrent layers are to act as on a prompt: see `recurrent/_swapping.py`."""
        return False

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        return None

    get_recurrent_state = get_conv_state

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        name_state(layer_idx, state_idx)
        return conv_states

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        return recurrent_states

    def place(self, width: int, rows: Rows, past: Tensor) -> None:
        """Says where `write` puts the rows, which are the last of trees of that width."""
        self._rows, self._first = rows, past if width == rows.width else past + (width - rows.width)
        vars(self).pop("places", None)

    @cached_property
    def places(self) -> list[Any]:
        """By group: where this pass's keys go."""
        return [group.places(self._rows, self._first) for group in self.groups]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> Buffers:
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
            if self.captured:  # Some models can count no more keys than they have positions.
                return range(min(group.capacity, limit) if end <= limit else group.capacity)
            return range(max(0, first + 1 - (group.window or first + 1)), end)

        self.spans = tuple(map(span, self.groups))
        return self.spans

    @contextmanager
    def during(self, tree: Tree, rows: Rows, past: Tensor) -> Iterator[Any]:
        self.place(tree.width, rows, past)
        _ = self.places  # Compiled code cannot trace its first reading.
        # Groups with one window have one span, and get one mask.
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
        """The keys and values that a layer reads, and where this pass's rows are in them."""
        group, index = self.members[self.sources.get(layer, layer)]
        keys, values, _ = self.groups[group].layers[index]
        return keys, values, self.layouts[group]

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values, layout = self.cached(layer)
        new = () if layer in self.sources else (key, value)
        if _kernels.may_run():
            out = _kernels.attend(query, keys, values, layout, scoring, *new)
            if out is not None:
                return out
        if new:
            self.write(layer, key, value)
        rows = _by_row(query).to(keys.dtype)  # Autocast may have changed it.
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


class _Layer(DynamicLayer):
    record_past = False

    def __init__(self, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized, self.is_sliding = True, window is not None


class _Thread(local):
    attend: Attend | None = None
    # What takes the place of transformers' attention functions. All that compiled code depends on.
    stand_in: Callable[..., Any] | None = None


_thread = _Thread()


@contextmanager
def standing_in(function: Callable[..., Any], attend: Attend | None = None) -> Iterator[None]:
    """In this thread, layers attend through `function`. It gets their own attention function,
    whether that is the eager one, and then its arguments.
    """
    _intercept_attention()
    outer = _thread.attend, _thread.stand_in
    try:
        _thread.attend, _thread.stand_in = attend, function
        yield
    finally:
        _thread.attend, _thread.stand_in = outer


@contextmanager
def intercepted(attend: Attend, dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """Gives a mask. In this thread, the layers that get it call `attend` for their attention."""
    with standing_in(_attention_function, attend):
        # It covers no keys, and so breaks any layer that attends by itself.
        yield torch.empty(1, 1, 1, 0, dtype=dtype, device=device)


@cache
def _intercept_attention() -> None:
    """Outside a pass of ours, and in other threads, transformers gets what it always did."""
    find = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function = find(attn_implementation, default)
        if _thread.stand_in is None:
            return function
        return partial(_thread.stand_in, function, attn_implementation == "eager")

    ALL_ATTENTION_FUNCTIONS.get_interface = get_interface  # type: ignore[method-assign]


def _attention_function(
    own: Callable[..., Any],
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    if attention_mask is None or attention_mask.shape[-1]:
        return own(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise ValueError("tree attention takes no position bias")
    run = _opaque_attend if torch.compiler.is_compiling() else _attend
    return run(module.layer_idx, query, key, value, *scoring_of(query, is_eager, options)), None


def scoring_of(query: Tensor, is_eager: bool, options: dict[str, Any]) -> Scoring:
    """From the keywords of an attention function. transformers' sdpa applies only the scale."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if not is_eager:
        return Scoring(scale, None, None)
    return Scoring(scale, options.get("softcap"), options.get("s_aux"))


def _attend(
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    assert _thread.attend is not None
    return _thread.attend(layer, query, key, value, Scoring(scale, softcap, sinks))


# The compiler sees none of the buffers, so it need not compile again when they move. Its own CUDA
# graphs would freeze their addresses, hence the tag, which torch has from 2.8 on.
_unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
_tags: dict[str, Any] = {} if _unsafe is None else {"tags": (_unsafe,)}
_opaque_attend = torch.library.custom_op(
    "treespec::_attend_in_pass", _attend, mutates_args=(), **_tags
)


@_opaque_attend.register_fake
def _(layer: int, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    batch, heads, rows, _ = query.shape
    return query.new_empty(batch, rows, heads, value.shape[-1])


def _by_row(states: Tensor) -> Tensor:
    """``[B, H, N, D]`` to ``[B * N, H, D]``."""
    return states.transpose(1, 2).flatten(0, 1)
