"""Copies of a cache's recurrent states. The cache's own stay as they are, to start again from."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["conv_states", "recurrent_states"]
KINDS: tuple[Kind, ...] = "conv_states", "recurrent_states"
Key = tuple[Kind, int, int]  # with the layer, and the state's index in it
# Moves a state to the end of each request's path, given its last row, or -1 to leave it.
Commit = Callable[[Tensor], None]


class RecurrentStates(dict[Key, Tensor]):
    """Empty for a model that has none."""

    def __init__(self, layers: list[Any], length: int) -> None:
        self._layers, self._length = layers, length
        self._sources: dict[Key, Tensor] = {
            (kind, at, index): state
            for at, layer in enumerate(layers)
            for kind in KINDS
            for index, state in getattr(layer, kind, {}).items()
            if state is not None
        }
        for key, state in self._sources.items():
            # A convolution gathers whole inputs, so its channels lie side by side.
            self[key] = _copy(state.mT).mT if key[0] == "conv_states" else _copy(state)
        self._counts = {
            at: int(layer.cumulative_length_linear)
            for at, layer in enumerate(layers)
            if ("conv_states", at, 0) in self and hasattr(layer, "cumulative_length_linear")
        }

    def reset(self, requests: list[int]) -> None:
        for key, state in self.items():
            state[requests] = self._sources[key][requests].to(state.dtype)

    def give_back(self, length: int) -> None:
        for key, source in self._sources.items():
            with torch.inference_mode(source.is_inference()), torch.no_grad():
                source.copy_(self[key])
        for at, count in self._counts.items():
            counter = self._layers[at].cumulative_length_linear
            with torch.inference_mode(counter.is_inference()):
                counter.fill_(count + length - self._length)


def _copy(state: Tensor) -> Tensor:
    return state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
