"""The interfaces of a step: its state, the target model, and a drafter on the device."""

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
UNBOUNDED = 2**62  # a limit that is never reached, and to which a length can still be added


@dataclass(frozen=True, eq=False)
class State:
    """Each request's progress, as int64 ``[B]`` tensors.

    The tensors' addresses never change, and only the loop writes to them.
    """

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

    def _of(self, slots: Tensor) -> "State":
        return State(**{k: v[slots] for k, v in vars(self).items() if v is not None})


class Output:
    """The result of one forward pass of the target. A padding row's values are arbitrary."""

    def __init__(
        self,
        logits: Tensor,
        hidden_states: tuple[Tensor, ...] = (),
        rows: Rows | None = None,
        commit_states: Callable[[Tensor], None] | None = None,
    ) -> None:
        # With `rows`, the tensors are [count, ...], and the properties unpack them to [B, N, ...].
        self._logits, self._hidden_states, self._rows = logits, hidden_states, rows
        # Sets the recurrent states to those after a path's last row. The function belongs to the
        # output and not the target, because each graph has its own.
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
        """Returns the layout of a step's rows. The output of a prefill has none."""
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
        """Updates the drafter after `tree` was verified.

        The tree's width varies from step to step. `state` has not yet advanced.
        """


class Prefill(NamedTuple):
    """The result of one prefill, for `n` requests whose prompts were read together."""

    tokens: Tensor  # [n, T]
    mask: Tensor | None  # [n, slots]: 0 at padding
    output: Output
    length: int  # of the cache, padding included
    positions: Integers  # [n]: the position of each prompt's last token
    memory: Any = None  # a head's cache of the same text, from an earlier `Drafts.memory`


class Target(Protocol):
    """A model with a cache for each slot. `past` counts each slot's cached tokens."""

    # The prompts' length, if the slots will be handed back as one transformers cache.
    shared_start: int | None

    @property
    def branching(self) -> bool:
        """Whether the target verifies trees. If not, it verifies chains, in lockstep."""

    @property
    def vocabulary(self) -> int: ...

    @property
    def packs(self) -> bool:
        """Whether a pass may have fewer rows than B * N."""

    @property
    def rows_are_independent(self) -> bool:
        """Whether no bit of a row's logits depends on the other rows of its pass."""

    def admit(self, indices: slice, source: Any, length: int, inputs: Any) -> Any:
        """Assigns those slots to requests whose first `length` tokens are cached in `source`.

        Returns a loan of that cache. Nothing is copied from it until the caller calls its `take`.
        """

    def room(self, past: Integers, live: Booleans) -> int:
        """Returns the most rows that a tree may have in the `live` slots."""

    def reach(self, past: Integers) -> Integers | None:
        """The most tokens that each slot may cache in one pass, if there is a limit."""

    def reserve(self, past: Integers, live: Booleans, width: int) -> Hashable:
        """Prepares for a pass, outside any graph.

        Returns any further Python values that the pass depends on, for its graph's key.
        """

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        """Runs one forward pass over `rows` rows of the trees. It may be repeated until
        `commit`.
        """

    def commit(self, accepted: Accepted, output: Output, state: State, moves: bool = True) -> None:
        """Keeps the accepted rows. Unless it `moves`, they are known to be each tree's first."""

    def discard(self, past: Integers) -> None:
        """Erases the cache entries of a pass from which nothing was committed.

        Masking them is not enough, since a NaN spreads through attention even when it is masked.
        """

    def recurrent_states(self) -> list[Tensor]:
        """Returns the tensors that `commit` overwrites. Its other writes are idempotent."""

    def written(self, state: State, width: int) -> list[Tensor]:
        """Returns the cache entries that a step from `state` wrote, to check a graph's replay."""
