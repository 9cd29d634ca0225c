"""The three drafters, which differ only in the evidence that they use."""

import os
from typing import Any, ClassVar, Self

import numpy as np

from treespec.core._checks import checked_integer
from treespec.core._shape import TreeShape
from treespec.core._topology import Topology
from treespec.drafters import _storage
from treespec.drafters._predictor import Predictor
from treespec.drafters._protocol import Drafting
from treespec.drafters._request import Request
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

        What it learns from requests stays within `max_bytes`: the oldest are forgotten first.
        """
        max_bytes = checked_integer(max_bytes, "max_bytes", 2**12, 2**62)
        self._predictor = Predictor(self._LOOKUP, self._RECYCLING, max_bytes)
        self._requests = 0
        self._places = None
        if shape is not None:
            topology = as_topology(shape)
            places = zip(topology.parents.tolist(), topology.ranks.tolist(), strict=True)
            self._places = list(places)[1:]

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        return self._start_on(self._predictor, prompt)

    def _start_on(self, predictor: Predictor, prompt: list[int]) -> Drafting:
        self._requests += 1
        return Request(predictor, self._requests % 2**32, self._places, prompt)

    @property
    def nbytes(self) -> int:
        """The memory that holds what it has learned."""
        return self._predictor.table.nbytes


class SuffixLookup(_TableDrafter):
    """Proposes what followed the text's last tokens before, in this request or an earlier one."""

    _LOOKUP, _RECYCLING = True, False


class TokenRecycling(_TableDrafter):
    """Proposes the tokens that the target found likely after the same last tokens before."""

    _LOOKUP, _RECYCLING = False, True


class Merged(_TableDrafter):
    """Suffix lookup and token recycling in one tree, likeliest paths first."""

    _LOOKUP, _RECYCLING = True, True

    def __init__(
        self, shape: TreeShape | Topology | None = None, *, max_bytes: int = MAX_BYTES
    ) -> None:
        super().__init__(shape, max_bytes=max_bytes)
        self._keeps_learning = True  # from one request to the next
        self._tokenizer = ""  # the fingerprint in the file that it came from
        self._last_token = 0  # the greatest in its primed table

    def start(self, prompt: list[int]) -> Drafting:
        """Begins a request whose text so far is `prompt`."""
        predictor = self._predictor if self._keeps_learning else self._new_predictor()
        return self._start_on(predictor, prompt)

    @property
    def nbytes(self) -> int:
        """The memory that holds what it has learned."""
        return (self._predictor.primed or self._predictor.table).nbytes

    def save(self, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
        """Writes what it has learned, which can hold its requests' words, as safetensors.

        With `tokenizer`, the file is later refused for any other.
        """
        own = self._predictor
        slots = (own.primed or own.table).used_slots()
        known = self._tokenizer if tokenizer is None else _storage.tokenizer_fingerprint(tokenizer)
        _storage.write(path, _storage.Stored(slots, np.asarray(own.weights), known))

    @classmethod
    def load(cls, path: str | os.PathLike[str], tokenizer: Any = None) -> Self:
        """A drafter whose requests each start from that table, and never write to it.

        So threads may share it, and no request learns from another. A damaged file, or one saved
        for another `tokenizer`, is a ValueError.
        """
        stored = _storage.read(path, len(cls()._predictor.weights))
        if tokenizer is not None and stored.tokenizer not in (
            "",
            _storage.tokenizer_fingerprint(tokenizer),
        ):
            raise ValueError(
                f"{path} was made for another tokenizer than {tokenizer.name_or_path or 'this one'}"
            )
        drafter = cls._from_slots(stored.slots)
        np.asarray(drafter._predictor.weights)[:], drafter._tokenizer = (
            stored.weights,
            stored.tokenizer,
        )
        return drafter

    @classmethod
    def _from_slots(cls, slots: np.ndarray) -> Self:
        drafter, table = cls(), Table(2**12 + 4 * slots.nbytes)
        table.fill(slots)
        drafter._last_token = int(slots["tokens"].max(initial=0))
        drafter._predictor.primed, drafter._keeps_learning = table, False
        return drafter

    def _variant(
        self, shape: TreeShape | Topology | None = None, *, keeps_learning: bool = False
    ) -> Self:
        """One that starts from the same primed table."""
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
