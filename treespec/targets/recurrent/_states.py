"""The slots' recurrent states, in float32."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from treespec.decode._workspace import Workspace

Kind = Literal["conv_states", "recurrent_states"]
KINDS: tuple[Kind, ...] = "conv_states", "recurrent_states"
Key = tuple[Kind, int, int]  # with the layer, and the state's index in it
RecurrentStates = dict[Key, Tensor]  # empty for a model that has none
# Moves a state to the end of each request's path, given its last row, or -1 to leave it.
Commit = Callable[[Tensor], None]


def states_in(cache: Any) -> RecurrentStates:
    """Those of one of transformers' caches."""
    return {
        (kind, at, index): state
        for at, layer in enumerate(cache.layers)
        for kind in KINDS
        for index, state in getattr(layer, kind, {}).items()
        if state is not None
    }


def states_like(cache: Any, workspace: Workspace, name: str, batch: int) -> RecurrentStates:
    states = {}
    for key, state in states_in(cache).items():
        is_conv = key[0] == "conv_states"  # It gathers whole inputs, so its channels come last.
        shape = batch, *(state.mT if is_conv else state).shape[1:]
        buffer = workspace.buffer((name, *key), shape, torch.float32, state.device)
        states[key] = buffer.mT if is_conv else buffer
    return states
