import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.drafters._protocol import Drafter
from treespec.drafters._source import Source
from treespec.speculation._arguments import Proposal
from treespec.speculation._draftings import OnError
from treespec.speculation._sizing import Sizing

@final
class Speculator:
    def __init__(
        self,
        batch: int = 1,
        *,
        drafter: Drafter | str | os.PathLike[str] | None = None,
        nodes: int | None = None,
        widths: Iterable[int] | None = None,
        costs: Mapping[int, float] | None = None,
        chains: bool = False,
        like: Any = None,
    ) -> None: ...
    def add(
        self,
        text: Any,
        *,
        limit: int | None = None,
        end_tokens: Any = (),
        prediction: Any = None,
        seed: int = 0,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> int: ...
    def remove(self, slot: int) -> None: ...
    @property
    def busy(self) -> bool: ...
    @property
    def costs(self) -> dict[int, float] | None: ...
    def propose(self) -> Proposal: ...
    def accept(self, logits: Any) -> Accepted: ...
    def update(self, tokens: Sequence[Any], logits: Any = None) -> Accepted: ...

    _pause: int
    @property
    def _starts(self) -> NDArray[np.int64]: ...
    @property
    def _paths(self) -> Accepted: ...
    @property
    def _reads_logits(self) -> bool: ...
    @property
    def _has_draftings(self) -> bool: ...
    @staticmethod
    def _for_loop(
        state: NDArray[np.int64],
        drafter: Drafter | None,
        sources: list[Source],
        sizing: Sizing,
        on_error: OnError = ...,
        like: Any = None,
        pace: int = ...,
    ) -> Speculator: ...
    def _configure(
        self, sizing: Sizing, vocabulary: int, chains: bool, calibrates: bool = True
    ) -> None: ...
    def _start(
        self,
        slot: int,
        text: list[int],
        answer: list[int],
        end_tokens: Iterable[int],
        prediction: list[int] | None,
        grammar: Any,
    ) -> None: ...
    def _stop(self, slot: int, pad: int | None = None) -> None: ...
    def _set_sampling(
        self, slot: int, seed: int, temperature: float, top_k: int, top_p: float, min_p: float
    ) -> None: ...
    def _plan(
        self, room: int, reach: NDArray[np.int64] | None = None, may_draft: bool = True
    ) -> tuple[Tree, Tree, int]: ...
    def _choose(self, logits: Any) -> tuple[Accepted, Accepted, bool] | None: ...
    def _follow(self, slot: int, tokens: list[int]) -> bool: ...
    def _learn(
        self,
        accepted: Accepted,
        counts: list[int] | None,
        logits: Any,
        top_logits: Any = None,
        top_tokens: Any = None,
    ) -> None: ...
    def _count_sources(self, counts: dict[str, int]) -> None: ...
    def _settle(self, seconds: float, agree: Callable[..., list[float]] | None = None) -> None: ...
