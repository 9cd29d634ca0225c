"""Stand-ins for the functions that transformers' recurrent layers call, for a twin of the model.

The cache tells each layer that it has no previous state. The layer then takes its prefill path,
which calls the functions in `STAND_INS` by their global names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from threading import local
from typing import Any

import torch
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._rows import Rows
from treespec.targets.recurrent._convolution import convolve
from treespec.targets.recurrent._delta_rule import delta_rule
from treespec.targets.recurrent._mamba2 import scan
from treespec.targets.recurrent._paths import Paths
from treespec.targets.recurrent._states import Commit, Key, Kind, RecurrentStates

FUNCTIONS: dict[str, tuple[Kind, Callable[..., tuple[Any, Commit]]]] = {
    "causal_conv1d_fn": ("conv_states", convolve),
    "torch_chunk_gated_delta_rule": ("recurrent_states", delta_rule),
    "mamba2_chunk_scan": ("recurrent_states", scan),
}


class RecurrentPass:
    def __init__(self, states: RecurrentStates, tree: Tree, rows: Rows, slots: slice) -> None:
        self.states, self.slots, devices = states, slots, {s.device for s in states.values()}
        self.paths = {device: Paths(tree, rows, slots, device) for device in devices}
        self.commits: dict[Key, Commit] = {}
        # The layer and state index from the model's latest call of the cache's `update_conv_state`.
        self.selected = 0, 0

    def run(self, name: str, *arguments: Any, **options: Any) -> Any:
        (kind, function), (layer, index) = FUNCTIONS[name], self.selected
        key = kind, layer, index if kind == "conv_states" else 0
        state = self.states[key][self.slots]
        with _in_float32(state.device.type):
            result, self.commits[key] = function(
                self.paths[state.device], state, *arguments, **options
            )
        return result

    def commit(self, last: Tensor) -> None:
        for key, commit in self.commits.items():
            commit(last[self.slots].to(self.states[key].device))


def _in_float32(device_type: str) -> Any:
    is_mixed = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_mixed else nullcontext()


class _CurrentPass(local):
    current: RecurrentPass | None = None


_thread = _CurrentPass()


def select_state(layer: int, index: int) -> None:
    """Records which layer is running, since the replaced functions are not told."""
    assert _thread.current is not None
    _thread.current.selected = layer, index


def _stand_in(name: str, *arguments: Any, **options: Any) -> Any:
    assert _thread.current is not None
    return _thread.current.run(name, *arguments, **options)


STAND_INS: dict[str, Callable[..., Any]] = {name: partial(_stand_in, name) for name in FUNCTIONS}


@contextmanager
def recurrent_pass(
    states: RecurrentStates, tree: Tree, rows: Rows, *, is_captured: bool
) -> Iterator[Commit]:
    """Runs this thread's recurrent layers over `tree`, and yields the function that commits them.

    Raises if a layer bypassed the replaced functions, as it does when a hub kernel replaces it.
    """
    slots = slice(0, rows.batch)
    # An engine's free slots would cost as much as the others. A graph cannot leave them out.
    if rows.is_packed and rows.starts.is_cpu and not is_captured:
        busy = rows.starts.diff().nonzero()[:, 0].tolist()
        slots = slice(busy[0], busy[-1] + 1) if busy else slots
    current, outer = RecurrentPass(states, tree, rows, slots), _thread.current
    try:
        _thread.current = current
        yield current.commit
    finally:
        _thread.current = outer
    if missed := sorted({layer for _, layer, _ in states.keys() - current.commits.keys()}):
        raise RuntimeError(f"treespec cannot take a tree through the recurrent layers {missed}")
