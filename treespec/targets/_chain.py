"""A transformers model as a target that verifies chains, with the model's own masks and cache.

With one row per pass, it makes exactly the same model calls as plain decoding.
"""

from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._protocols import UNBOUNDED, Booleans, Integers, Output, State
from treespec.decode._rows import Rows
from treespec.speculation._sizing import MAX_TREE_WIDTH
from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, is_plain, is_recurrent
from treespec.targets._hooks import activated_on_every_row, activation_settings
from treespec.targets._indexer import TopKByRow, group_sizes
from treespec.targets._models import expert_capacity, position_limit, text_config
from treespec.targets._plain import PlainSteps
from treespec.targets._snapshot import Snapshot

# The longest chain through recurrent layers, for which transformers keeps one state per row.
LONGEST_RECURRENT = 16
SPARE_POSITIONS = 2  # Some models count their positions from 2.
COUNTS_POSITIONS = "create_position_ids_from_input_ids"


class ChainTarget:
    """The `Target` for chains. It also serves as its own `Loan`, since the cache never moves.

    Rejected rows stay in the cache until the loop next needs the cache.
    """

    branching = packs = rows_are_independent = False

    def __init__(self, steps: PlainSteps, length: int, *, drafts: bool) -> None:
        """`length` is the loop's count of the cached tokens."""
        self.steps, self.length, self.drafts = steps, length, drafts
        self.layers = cache_layers(steps.cache) if drafts else []
        self.vocabulary: int = getattr(text_config(steps.model), "vocab_size", None) or 2**31
        self.limit = position_limit(steps.model)
        self.longest = LONGEST_RECURRENT if any(map(is_recurrent, self.layers)) else UNBOUNDED
        self.longest = min(self.longest, expert_capacity(steps.model))
        is_sparse = not all(map(is_plain, self.layers))
        self.group_sizes = group_sizes(text_config(steps.model)) if is_sparse else []
        self.activations = activation_settings(steps.model) if drafts else []
        # Models such as NLLB give their pad token no position, but count it once it is cached. So a
        # pass must end at that token.
        counters = (m for m in steps.model.modules() if hasattr(m, COUNTS_POSITIONS) and drafts)
        self.uncounted: int | None = next((getattr(m, "padding_idx", None) for m in counters), None)
        self.shared_start: int | None = None  # It matters only where each slot has its own cache.
        self._last_tokens: Tensor | None = None  # those of the last pass, until `discard`
        self._grown_layers: list[Any] = []  # the cache layers that the last pass added to
        self._snapshot: Snapshot | None = None  # a caller's cache, before the last pass

    def admit(self, indices: slice, source: Any, length: int, inputs: Any) -> "ChainTarget":
        return self

    def take(self) -> None:
        for layer in self.layers:
            _transformers.record_past(layer, LONGEST_RECURRENT)

    def give_back(self, length: int, *, is_caught_up: bool) -> None:
        """Stops recording the past. After a failure, also restores a caller's cache.

        A failure may leave rejected rows or half a pass in the cache.
        """
        if self._snapshot is not None and not is_caught_up:
            self._snapshot.restore()
        for layer in self.layers:
            if hasattr(layer, "record_past"):
                layer.record_past = False

    def room(self, past: Integers, live: Booleans) -> int:
        free = (
            self.limit - int(past[0]) - SPARE_POSITIONS if past[0] < self.limit else MAX_TREE_WIDTH
        )
        return max(1, min(self.longest, free)) if self.drafts else 1

    def reach(self, past: Integers) -> None:
        return None

    def reserve(self, past: Integers, live: Booleans, width: int) -> None:
        self.discard(past)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        if _transformers.is_user_cache(self.steps.cache):
            self._snapshot = Snapshot(self.steps.cache)
        before, self._last_tokens = list(map(_length, self.layers)), tree.tokens.clone()
        slots = self.length + tree.width
        indexer = TopKByRow(tree.width, slots, self.group_sizes)
        with (
            indexer if self.group_sizes else nullcontext(),
            activated_on_every_row(self.activations),
        ):
            logits, *states = self._run(self._last_tokens)
        # Keys for cross-attention may be in the same cache, and do not grow.
        self._grown_layers = [
            layer
            for layer, length in zip(self.layers, before, strict=True)
            if is_recurrent(layer) or _length(layer) != length
        ]
        flat = tuple(each.flatten(0, 1) for each in states)
        return Output(logits.flatten(0, 1), flat, Rows(tree.sizes, tree.width, rows))

    def _run(self, tokens: Tensor) -> list[Tensor]:
        """Returns the logits, and then the hidden states."""
        ends = [tokens.shape[1]]
        if self.uncounted is not None:
            ends[:0] = ((tokens[:, :-1] == self.uncounted).any(0).nonzero()[:, 0] + 1).tolist()
        runs = (self.steps.run(tokens[:, :end], start) for start, end in pairwise([0, *ends]))
        parts = zip(*((logits, *states) for logits, states in runs), strict=True)
        return [torch.cat(each, 1) if each[1:] else each[0] for each in parts]

    def commit(self, accepted: Accepted, output: Output, state: State, moves: bool = True) -> None:
        """Does nothing: `discard` crops later, once the host has applied any stop string."""

    def discard(self, past: Integers) -> None:
        """Crops the cache to `past` tokens, and appends the last pass's kept tokens to the text."""
        if self._last_tokens is not None:
            kept = int(past[0]) - self.length
            for layer in self._grown_layers:
                layer.crop(kept - self._last_tokens.shape[1])
            self.steps.extend(self._last_tokens[:, :kept])
            self.length, self._last_tokens = int(past[0]), None

    def rewind(self, committed: Integers, wanted: Integers) -> Integers:
        self.discard(wanted)
        return wanted

    def recurrent_states(self) -> list[Tensor]:
        return []

    def written(self, state: State, width: int) -> list[Tensor]:
        return []


def _length(layer: Any) -> int | None:
    return None if getattr(layer, "keys", None) is None else int(layer.get_seq_length())
