"""What a step is made of: its state, a target, and a drafter."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._rows import Rows

Integers = NDArray[np.int64]
Booleans = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class State:
    """int64 ``[B]`` tensors, whose addresses never change. Only the loop writes to them."""

    root: Tensor
    """The last emitted token, which is not yet cached."""
    past: Tensor
    """The root's slot in the target's cache, padding included."""
    position: Tensor
    """The root's position in the text."""
    remaining: Tensor
    """The most tokens still to come. At 0 a request is finished, and advances by 0."""
    seed: Tensor
    """The bits of each request's ``seed=``, or 0."""
    padding_mask: Tensor | None = None
    """The prompt's attention mask, ``[B, T]``, if it hides anything."""


class Output:
    """What a pass of the target gave. A padding row's values are arbitrary."""

    def __init__(
        self,
        logits: Tensor,
        hidden_states: tuple[Tensor, ...] = (),
        rows: Rows | None = None,
        commit_states: Callable[[Tensor], None] | None = None,
    ) -> None:
        # With `rows`, the tensors are [count, ...], and are laid out by request only when asked.
        self._logits, self._hidden_states, self._rows = logits, hidden_states, rows
        # Moves recurrent states to a path's last row. It stays here, as each graph has its own.
        self._commit_states = commit_states

    @property
    def logits(self) -> Tensor:
        """``[B, N, V]``; after the prefill, ``[B, 1, V]``."""
        return self._by_request(self._logits)

    @property
    def hidden_states(self) -> tuple[Tensor, ...]:
        """``[B, N, H]`` for each of the drafter's `layers`, in their order.

        After the prefill, N counts the prompt's tokens that were not cached already.
        """
        return tuple(map(self._by_request, self._hidden_states))

    def _by_request(self, values: Tensor) -> Tensor:
        return values if self._rows is None else self._rows.unpack(values)

    def _layout(self) -> Rows:
        """That of a step's rows. A prefill has none."""
        assert self._rows is not None
        return self._rows


class BatchDrafter(Protocol):
    """Drafts for a whole batch, on the device of `State`, for one call at a time.

    On CUDA, `propose` and `commit` are captured in graphs, and then only their kernels run. So they
    must keep what they learn in tensors written in place, and never read a value on the host.
    """

    @property
    def layers(self) -> tuple[int, ...]:
        """The indices into transformers' ``hidden_states`` that `Output` is to hold."""

    def prefill(self, tokens: Tensor, output: Output, state: State, /) -> None:
        """Begins a call with the prompts, ``[B, T]``. `state.root` is the token after them."""

    def propose(self, state: State, /, *, out: Tree) -> Tensor:
        """Fills `out` with trees under the roots. Returns each row's own log-probability.

        The loop keeps the likeliest rows. It may skip this call in a step, or repeat it.
        """

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State, /) -> None:
        """Takes in the verified `tree`, whose width varies. `state` has not yet advanced."""


class Prefill(NamedTuple):
    """The prompts of requests that the model has read together."""

    tokens: Tensor  # [n, T]
    mask: Tensor | None  # [n, slots]: 0 at padding
    output: Output
    length: int  # of the cache, padding included
    positions: Integers  # [n]: that of each prompt's last token
    memory: Any = None  # what a head had cached of the same text


class Target(Protocol):
    """A model with a cache for each slot. `past` counts each slot's cached tokens."""

    @property
    def branching(self) -> bool:
        """If not, it takes chains, and the requests must move in lockstep."""

    @property
    def vocabulary(self) -> int: ...

    @property
    def packs(self) -> bool:
        """Whether a pass may have fewer rows than B * N."""

    def room(self, past: Integers, live: Booleans) -> int:
        """The widest tree for the `live` slots."""

    def reach(self, past: Integers) -> Integers | None:
        """The most tokens that each slot may cache in one pass, if there is a limit."""

    def reserve(self, past: Integers, live: Booleans, width: int) -> Hashable:
        """Prepares for a pass, outside any graph. Returns what else its graph depends on."""

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        """Runs that many of the trees' rows. It may be repeated until `commit`."""

    def commit(self, accepted: Accepted, output: Output, state: State) -> None: ...

    def discard(self, past: Integers) -> None:
        """Wipes out a pass of which nothing was committed, as a hidden NaN would still spread."""

    def recurrent_states(self) -> list[Tensor]:
        """What a commit overwrites. Its other writes are idempotent."""

    def written(self, state: State, width: int) -> list[Tensor]:
        """What a step from `state` has left in the cache, to check a graph by."""
