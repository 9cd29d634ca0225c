"""Inspecting transformers' caches, and moving their contents into the slots and back."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, StaticLayer
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from treespec.decode._protocols import Integers
from treespec.decode._workspace import Workspace
from treespec.targets._kv import AttentionSpan, KeyValues, Pair
from treespec.targets._models import masks_windows, text_config
from treespec.targets.recurrent._states import RecurrentStates, states_in

# These are names and not classes, because older versions of transformers lack some of them.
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
    """Returns the cache's layers. Of an encoder-decoder cache, only those for self-attention."""
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))


def is_plain(layer: Any) -> bool:
    """Whether a cache layer holds nothing but keys, values and recurrent states."""
    return type(layer).__name__ in PLAIN_LAYERS


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionCacheLayerMixin)


def new_cache(model: Any) -> Any:
    """Returns an empty cache with which the model's outputs are the same as without a cache."""
    cache = DynamicCache(config=model.config)
    return DynamicCache() if any(cache.is_sliding) and not masks_windows(model) else cache


def layer_windows(model: Any, cache: Any) -> list[int | None]:
    """Each layer's sliding window or chunk size, whether the cache or the mask applies it."""
    fresh = DynamicCache(config=model.config) if any(cache.is_sliding) else new_cache(model)
    pairs = zip_longest(cache.layers, fresh.layers)
    return [
        getattr(layer, "sliding_window", None) or getattr(default, "sliding_window", None)
        for layer, default in pairs
    ]


def key_values_like(
    model: Any, source: Any, workspace: Workspace, name: str, batch: int
) -> KeyValues:
    """Returns a KV cache with `batch` slots, for layers like those of the prefilled `source`."""
    is_chunked = "chunked_attention" in (getattr(text_config(model), "layer_types", None) or ())
    samples = {
        at: (layer.keys, layer.values)
        for at, layer in enumerate(source.layers)
        if getattr(layer, "keys", None) is not None
    }
    reaches = [
        AttentionSpan(
            window,
            _tokens_kept(source.layers[at]) if at in samples else None,
            is_chunked and bool(window),
        )
        for at, window in enumerate(layer_windows(model, source))
    ]
    return KeyValues(workspace, name, batch, samples, reaches)


@dataclass
class Loan:
    """A prefilled DynamicCache or StaticCache, whose contents move into some slots and back.

    Do not use `source` between `take` and `give_back`. Meanwhile it keeps the recurrent states from
    the end of the prompt, which is the only point that those states can be rolled back to.
    """

    source: Any
    length: int  # of the prompts that `source` holds
    padding_mask: Tensor | None
    indices: slice  # the slots that receive the contents
    cache: KeyValues
    recurrent: RecurrentStates
    max_tokens: int  # the greatest length that a text can reach
    is_taken: bool = False

    def __post_init__(self) -> None:
        self._conv_lengths = {
            at: int(layer.cumulative_length_linear)
            for at, layer in enumerate(self.source.layers)
            if ("conv_states", at, 0) in self.recurrent
            and hasattr(layer, "cumulative_length_linear")
        }

    def take(self) -> None:
        mask = self.padding_mask
        padding = None if mask is None else (mask == 0).cpu().numpy()
        for group, members in self.cache.members.items():
            layers = [self.source.layers[at] for at in members]
            held = range(max(0, self.length - layers[0].keys.shape[2]), self.length)
            group.load(self.indices, _drain(layers), held, padding, self.max_tokens)
        for key, state in states_in(self.source).items():
            self.recurrent[key][self.indices] = state
        self.is_taken = True

    def rewind(self, committed: Integers, wanted: Integers) -> Integers:
        """Rolls the slots back from `committed` to `wanted`, and returns the lengths reached.

        With recurrent states, a slot that has to roll back at all goes back to the prompt's end.
        """
        if not self.recurrent:
            return wanted
        ahead = np.flatnonzero(committed != wanted).tolist()
        for key, state in states_in(self.source).items():
            self.recurrent[key][self.indices][ahead] = state[ahead].float()
        return np.where(committed != wanted, self.length, wanted)

    def give_back(self, length: int, *, is_caught_up: bool) -> None:
        """Moves the first `length` tokens, which every slot must have, back into `source`.

        `is_caught_up` says that every slot is at exactly that length. If not, a model with
        recurrent states gets back only the prompt, since its states are valid for no other length.
        """
        if is_caught_up:
            self._give_back_states(length)
        elif self.recurrent:
            length = self.length
        for at, (group, index) in self.cache.places.items():
            layer = self.source.layers[at]
            # `take` was interrupted before it emptied this layer.
            if layer.keys is not None and not self.is_taken:
                continue
            pair = group.between(index, self.indices, int(group.oldest_kept(length)), length)
            if isinstance(layer, StaticLayer):
                _refill(layer, *pair, length)
                continue
            layer.keys, layer.values = group.workspace.copy_if_reused(*pair)
            if layer.is_sliding:
                layer.cumulative_length = length

    def _give_back_states(self, length: int) -> None:
        for key, state in states_in(self.source).items():
            with torch.inference_mode(state.is_inference()), torch.no_grad():
                state.copy_(self.recurrent[key][self.indices])
        for at, count in self._conv_lengths.items():
            counter = self.source.layers[at].cumulative_length_linear
            with torch.inference_mode(counter.is_inference()):
                counter.fill_(count + length - self.length)

    def longest_prefix(self, committed: int, wanted: int) -> int:
        """Returns the longest length, at most `wanted`, that this one slot can roll back to."""
        lengths = [committed, self.length] if self.recurrent else [min(committed, wanted)]
        return next((each for each in lengths if each <= wanted and self._has_keys_for(each)), 0)

    def _has_keys_for(self, length: int) -> bool:
        groups = self.cache.groups
        return all(each.origins[self.indices][0] <= each.oldest_kept(length) for each in groups)

    def prefix(self, length: int) -> Any:
        """Returns a new transformers cache with the slot's first `length` tokens.

        Use it at once, since its keys and values may be views of the slot's buffers.
        """
        other = copy.copy(self)
        other.source = copy.deepcopy(self.source)
        other.give_back(length, is_caught_up=length != self.length)
        return other.source

    def copy(self, length: int) -> Any:
        """As `prefix`, but it shares no memory with the slot."""
        cache = self.prefix(length)
        for at in self.cache.places:
            layer = cache.layers[at]
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return cache


def _drain(layers: list[Any]) -> Iterator[Pair]:
    """Yields each layer's keys and values and then frees them, so the cache is never held twice.

    A static layer keeps its tensors.
    """
    for layer in layers:
        yield layer.keys, layer.values
        if not isinstance(layer, StaticLayer):
            layer.keys = layer.values = None


def _tokens_kept(layer: Any) -> int | None:
    """Returns how many recent tokens a cache layer keeps, or None if it keeps them all."""
    if not layer.is_sliding or getattr(layer, "record_past", False):
        return None
    return int(layer.max_cache_len if isinstance(layer, StaticLayer) else layer.sliding_window - 1)


def _refill(layer: Any, keys: Tensor, values: Tensor, length: int) -> None:
    """Overwrites a static cache layer in place, since compiled code holds its addresses."""
    held = keys.shape[2]
    with torch.inference_mode(layer.keys.is_inference()), torch.no_grad():
        for theirs, ours in (layer.keys, keys), (layer.values, values):
            theirs[:, :, :held] = ours
            theirs[:, :, held:] = 0
        layer.cumulative_length.fill_(held)
    if layer.is_sliding:
        layer.cumulative_length_int = length
