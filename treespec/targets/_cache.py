"""transformers' caches: what they hold, and moving that into slots and back."""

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
from treespec.targets._kv import KeyValues, Pair, Reach
from treespec.targets._models import masks_windows, text_config
from treespec.targets.recurrent._states import RecurrentStates, states_in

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


def key_values_like(
    model: Any, source: Any, workspace: Workspace, name: str, batch: int
) -> KeyValues:
    """Buffers for that many slots, for layers like those of the prefilled cache `source`."""
    is_chunked = "chunked_attention" in (getattr(text_config(model), "layer_types", None) or ())
    samples = {
        at: (layer.keys, layer.values)
        for at, layer in enumerate(source.layers)
        if getattr(layer, "keys", None) is not None
    }
    reaches = [
        Reach(
            window, _kept(source.layers[at]) if at in samples else None, is_chunked and bool(window)
        )
        for at, window in enumerate(layer_windows(model, source))
    ]
    return KeyValues(workspace, name, batch, samples, reaches)


@dataclass
class Loan:
    """A prefilled DynamicCache or StaticCache, whose contents move into some slots and back.

    Between `take` and `give_back` the source is not to be used. Its recurrent states stay as they
    were after the prompt, which is the only place that such a state can go back to.
    """

    source: Any
    length: int  # of the prompts in it
    padding_mask: Tensor | None
    own: slice  # the slots
    cache: KeyValues
    recurrent: RecurrentStates
    most: int  # tokens that a text can reach
    is_taken: bool = False

    def __post_init__(self) -> None:
        self._counts = {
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
            group.load(self.own, _emptying(layers), held, padding, self.most)
        for key, state in states_in(self.source).items():
            self.recurrent[key][self.own] = state
        self.is_taken = True

    def rewind(self, committed: Integers, wanted: Integers) -> Integers:
        """Goes back to the `wanted` lengths, or further if it must. Returns where it is."""
        if not self.recurrent:
            return wanted
        ahead = np.flatnonzero(committed != wanted).tolist()
        for key, state in states_in(self.source).items():
            self.recurrent[key][self.own][ahead] = state[ahead].float()
        return np.where(committed != wanted, self.length, wanted)

    def give_back(self, length: int, *, is_caught_up: bool) -> None:
        """Leaves in the source the first `length` tokens, which every slot must have.

        Unless all are caught up to just that length, recurrent states go back to the prompt's end.
        """
        if is_caught_up:
            self._give_back_states(length)
        elif self.recurrent:
            length = self.length
        for at, (group, index) in self.cache.places.items():
            layer = self.source.layers[at]
            if layer.keys is not None and not self.is_taken:  # The taking was cut short.
                continue
            pair = group.between(index, self.own, int(group.oldest_kept(length)), length)
            if isinstance(layer, StaticLayer):
                _refill(layer, *pair, length)
                continue
            layer.keys, layer.values = group.workspace.hand_out(*pair)
            if layer.is_sliding:
                layer.cumulative_length = length

    def _give_back_states(self, length: int) -> None:
        for key, state in states_in(self.source).items():
            with torch.inference_mode(state.is_inference()), torch.no_grad():
                state.copy_(self.recurrent[key][self.own])
        for at, count in self._counts.items():
            counter = self.source.layers[at].cumulative_length_linear
            with torch.inference_mode(counter.is_inference()):
                counter.fill_(count + length - self.length)

    def longest_prefix(self, committed: int, wanted: int) -> int:
        """The most tokens, up to `wanted`, that one slot's cache can be cut back to."""
        lengths = [committed, self.length] if self.recurrent else [min(committed, wanted)]
        return next((each for each in lengths if each <= wanted and self._holds(each)), 0)

    def _holds(self, length: int) -> bool:
        groups = self.cache.groups
        return all(each.origins[self.own][0] <= each.oldest_kept(length) for each in groups)

    def prefix(self, length: int) -> Any:
        """A new cache with those first tokens. Use it at once, as its keys are the slot's own."""
        other = copy.copy(self)
        other.source = copy.deepcopy(self.source)
        other.give_back(length, is_caught_up=length != self.length)
        return other.source


def _emptying(layers: list[Any]) -> Iterator[Pair]:
    """Frees each layer's tensors once they are copied, so the text is never held twice."""
    for layer in layers:
        yield layer.keys, layer.values
        if not isinstance(layer, StaticLayer):
            layer.keys = layer.values = None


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
            own[:, :, :held] = ours
            own[:, :, held:] = 0
        layer.cumulative_length.fill_(held)
    if layer.is_sliding:
        layer.cumulative_length_int = length
