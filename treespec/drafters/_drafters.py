"""The three drafters, which differ only in whether they use lookup, recycling or both."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from treespec.core._checks import checked_integer
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology
from treespec.drafters import _storage
from treespec.drafters._lookup import Lookup, linked_shape
from treespec.drafters._predictor import Predictor
from treespec.drafters._protocol import Drafting
from treespec.drafters._table import Table

MAX_BYTES = 256 * 2**20


def as_topology(shape: TreeShape | Topology) -> Topology:
    if isinstance(shape, TreeShape):
        return shape.topology()
    if not isinstance(shape, Topology):
        raise TypeError(f"shape must be a TreeShape or a Topology, got {type(shape).__name__}")
    return shape


class _TableDrafter:
    _LOOKUP: ClassVar[bool]
    _RECYCLING: ClassVar[bool]

    def __init__(
        self, shape: TreeShape | Topology | None = None, *, max_bytes: int = MAX_BYTES
    ) -> None:
        """Drafts the likeliest tree, or fills a fixed `shape`.

        The drafter's table takes at most `max_bytes`. When the table is full, the entries of the
        oldest requests are evicted first.
        """
        max_bytes = checked_integer(max_bytes, "max_bytes", 2**12, 2**62)
        self._predictor = Predictor(self._LOOKUP, self._RECYCLING, max_bytes)
        self._request_count = 0
        self._shape = None if shape is None else linked_shape(as_topology(shape))

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        return self._start_on(self._predictor, prompt)

    def _start_on(self, predictor: Predictor, prompt: list[int]) -> Drafting:
        self._request_count += 1
        return Lookup(predictor, self._request_count % 2**32, self._shape, prompt)

    @property
    def nbytes(self) -> int:
        """The size of the drafter's table, in bytes."""
        return self._predictor.table.nbytes


class SuffixLookup(_TableDrafter):
    """Proposes what followed earlier occurrences of the text's last tokens.

    It searches this request's text and the texts of earlier requests.
    """

    _LOOKUP, _RECYCLING = True, False


class TokenRecycling(_TableDrafter):
    """Proposes the target's top tokens from earlier occurrences of the text's last tokens."""

    _LOOKUP, _RECYCLING = False, True


class Merged(_TableDrafter):
    """Suffix lookup and token recycling in one tree, likeliest paths first."""

    _LOOKUP, _RECYCLING = True, True

    def __init__(
        self, shape: TreeShape | Topology | None = None, *, max_bytes: int = MAX_BYTES
    ) -> None:
        super().__init__(shape, max_bytes=max_bytes)
        self._keeps_learning = True  # whether requests share one table and one set of weights
        self._fingerprint = ""  # from the loaded file, if any
        self._max_token_id = 0  # the greatest token id in the primed table

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        predictor = self._predictor if self._keeps_learning else self._new_predictor()
        return self._start_on(predictor, prompt)

    @property
    def nbytes(self) -> int:
        """The size in bytes of the drafter's table, or of the loaded table if there is one."""
        return (self._predictor.primed or self._predictor.table).nbytes

    def save(self, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
        """Writes the drafter's table and weights to a safetensors file.

        The table can contain text from the drafter's requests. If `tokenizer` is given, the file
        records its fingerprint, and `load` refuses a different tokenizer.
        """
        predictor = self._predictor
        slots = (predictor.primed or predictor.table).used_slots()
        fingerprint = (
            self._fingerprint if tokenizer is None else _storage.tokenizer_fingerprint(tokenizer)
        )
        _storage.write(path, _storage.Stored(slots, np.asarray(predictor.weights), fingerprint))

    @classmethod
    def load(cls, path: str | os.PathLike[str], tokenizer: Any = None) -> Self:
        """Returns a drafter whose requests each start from the saved table and never write to it.

        Threads may therefore share the drafter, and no request learns from another. Raises
        ValueError if the file is damaged, or was saved for a tokenizer other than `tokenizer`.
        """
        stored = _storage.read(path, len(cls()._predictor.weights))
        if tokenizer is not None and stored.tokenizer not in (
            "",
            _storage.tokenizer_fingerprint(tokenizer),
        ):
            name = getattr(tokenizer, "name_or_path", "") or "this one"
            raise ValueError(f"{path} was made for another tokenizer than {name}")
        drafter = cls._from_slots(stored.slots)
        np.asarray(drafter._predictor.weights)[:], drafter._fingerprint = (
            stored.weights,
            stored.tokenizer,
        )
        return drafter

    @classmethod
    def _from_slots(cls, slots: np.ndarray) -> Self:
        drafter, table = cls(), Table(2**12 + 4 * slots.nbytes)
        # `fill` starts from the end. Slots that arrive in the order of their keys push each other
        # the least far from home, where any other order loses about one in a thousand.
        table.fill(slots[np.argsort(slots["key"])[::-1]])
        drafter._max_token_id = int(slots["tokens"].max(initial=0))
        drafter._predictor.primed, drafter._keeps_learning = table, False
        return drafter

    def _variant(
        self, shape: TreeShape | Topology | None = None, *, keeps_learning: bool = False
    ) -> Self:
        """A new drafter that shares this one's primed table and starts from its weights."""
        other = type(self)(shape)
        other._predictor, other._keeps_learning = self._new_predictor(), keeps_learning
        return other

    def _new_predictor(self) -> Predictor:
        predictor = Predictor(True, True, MAX_BYTES)
        np.asarray(predictor.weights)[:], predictor.primed = (
            self._predictor.weights,
            self._predictor.primed,
        )
        return predictor


@dataclass
class PrivateLookup:
    """Gives each request a new `Merged`, so that its speed reveals nothing about others' text."""

    shape: TreeShape | Topology | None = None

    def start(self, prompt: list[int]) -> Drafting:
        return Merged(self.shape).start(prompt)
