"""Borrowing the tensors of transformers' caches, and handing them back."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticLayer
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from treespec.decode._cache import Buffers, LayerGroup
from treespec.modeling._models import masks_windows, text_config
from treespec.modeling.recurrent._states import RecurrentStates

# By name, as the older versions of transformers lack some.
PLAIN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
}


def cache_layers(cache: Any) -> list[Any]:
    """The layers that grow with the text."""
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))


def is_plain(layer: Any) -> bool:
    """Whether it holds no more than keys, values and recurrent states."""
    return type(layer).__name__ in PLAIN_LAYERS


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionCacheLayerMixin)


def new_cache(model: Any) -> Any:
    """An empty cache with which the model gives what it gives with none."""
    cache = DynamicCache(config=model.config)
    return DynamicCache() if any(cache.is_sliding) and not masks_windows(model) else cache


def layer_windows(model: Any, cache: Any) -> list[int | None]:
    """Each layer's sliding window or chunk size, whether the cache or the mask applies it."""
    own = DynamicCache(config=model.config) if any(cache.is_sliding) else new_cache(model)
    pairs = zip_longest(cache.layers, own.layers)
    return [
        getattr(layer, "sliding_window", None) or getattr(default, "sliding_window", None)
        for layer, default in pairs
    ]


class BorrowedCache:
    """The tensors of a prefilled DynamicCache or StaticCache: keys and values in layer groups,
    and recurrent states.
    """

    def __init__(
        self,
        source: Any,
        length: int,
        windows: list[int | None],
        padding_mask: Tensor | None = None,
        *,
        chunked: bool = False,
    ) -> None:
        self.source, self.length, self.windows = source, length, windows
        self.recurrent = RecurrentStates(source.layers, length)
        padding = None if padding_mask is None else padding_mask == 0
        members: dict[Any, list[Buffers]] = {}
        places = {}
        for at, (layer, window) in enumerate(zip(source.layers, windows, strict=False)):
            if getattr(layer, "keys", None) is None:
                continue
            first, slots = max(0, length - layer.keys.shape[2]), layer.keys.shape[2]
            kind = window, _kept(layer), layer.keys.device, first, slots
            places[at] = kind, len(members.setdefault(kind, []))
            members[kind].append(Buffers(layer.keys, layer.values, first))
        groups = {
            kind: LayerGroup(own, kind[0], kind[1], padding, chunked=chunked)
            for kind, own in members.items()
        }
        self.groups = list(groups.values())
        # By layer, for those with keys of their own.
        self.places = {at: (groups[kind], index) for at, (kind, index) in places.items()}

    def release_source(self) -> None:
        """So that growing frees each layer's old tensors. `give_back` must follow."""
        for at in self.places:
            if not isinstance(layer := self.source.layers[at], StaticLayer):
                layer.keys = layer.values = None

    def give_back(self, length: int, *, is_level: bool) -> None:
        """Leaves in the source the first `length` slots, which every request must have.

        A recurrent state cannot be cut short. So unless all requests are level at that length, a
        cache that has one goes back as it came.
        """
        if is_level:
            self.recurrent.give_back(length)
        elif self.recurrent:
            length = self.length
        for at, (group, index) in self.places.items():
            keys, values = group.layers[index].between(group.oldest_kept(length), length)
            if isinstance(layer := self.source.layers[at], StaticLayer):
                _refill(layer, keys, values, length)
            else:
                layer.keys, layer.values = keys, values
                if layer.is_sliding:
                    layer.cumulative_length = length


def borrow(model: Any, source: Any, length: int, padding_mask: Tensor | None) -> BorrowedCache:
    kinds = getattr(text_config(model), "layer_types", None) or ()
    windows = layer_windows(model, source)
    return BorrowedCache(
        source, length, windows, padding_mask, chunked="chunked_attention" in kinds
    )


def _kept(layer: Any) -> int | None:
    """How many of the last tokens the layer holds, or None for all."""
    if not layer.is_sliding or getattr(layer, "record_past", False):
        return None
    return int(layer.max_cache_len if isinstance(layer, StaticLayer) else layer.sliding_window - 1)


def _refill(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """In place, as compiled code holds a static cache's addresses."""
    held = keys.shape[2]
    with torch.inference_mode(layer.keys.is_inference()), torch.no_grad():
        for own, ours in (layer.keys, keys), (layer.values, values):
            if ours.data_ptr() != own.data_ptr():
                own[:, :, :held] = ours
            own[:, :, held:] = 0
        layer.cumulative_length.fill_(held)
    if layer.is_sliding:
        layer.cumulative_length_int = length
