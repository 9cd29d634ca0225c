"""Borrowing the tensors of transformers' caches, and handing them back."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticLayer

from treespec.decode._cache import Buffers, LayerGroup


def layer_windows(model: Any) -> list[int | None]:
    """Each layer's sliding window, as the model's own cache would have it."""
    layers = DynamicCache(config=model.config).layers
    return [getattr(layer, "sliding_window", None) for layer in layers]


class BorrowedCache:
    """The tensors of a prefilled DynamicCache or StaticCache, in layer groups."""

    def __init__(self, source: Any, windows: list[int | None], padding_mask: Tensor | None) -> None:
        self.source, self.length = source, int(source.get_seq_length())
        padding = None if padding_mask is None else padding_mask == 0
        members: dict[Any, list[Buffers]] = {}
        places = []
        for layer, window in zip(source.layers, windows, strict=False):
            first, slots = max(0, self.length - layer.keys.shape[2]), layer.keys.shape[2]
            kind = window, _kept(layer), layer.keys.device, first, slots
            places.append((kind, len(members.setdefault(kind, []))))
            members[kind].append(Buffers(layer.keys, layer.values, first))
        groups = {kind: LayerGroup(own, kind[0], kind[1], padding) for kind, own in members.items()}
        self.groups = list(groups.values())
        self.places = [(groups[kind], index) for kind, index in places]  # by layer

    def release_source(self) -> None:
        """So that growing frees each layer's old tensors. `give_back` must follow."""
        for layer in self.source.layers[: len(self.places)]:
            if not isinstance(layer, StaticLayer):
                layer.keys = layer.values = None

    def give_back(self, length: int) -> None:
        """Leaves in the source the first `length` slots, which every request must have."""
        for layer, (group, index) in zip(self.source.layers, self.places, strict=False):
            keys, values = group.layers[index].between(group.oldest_kept(length), length)
            if isinstance(layer, StaticLayer):
                _refill(layer, keys, values, length)
            else:
                layer.keys, layer.values = keys, values
                if layer.is_sliding:
                    layer.cumulative_length = length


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
