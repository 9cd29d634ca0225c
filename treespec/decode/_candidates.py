"""Drafted trees on the host, and making one tree of a head's and a lookup's."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treespec.core._prune import prune
from treespec.core._tree import Tree


class Source(IntEnum):
    """Which drafter proposed the row. Each has a calibration of its own."""

    DRAFTER = 0
    BOTH = 1
    LOOKUP_AGAINST_HEAD = 2
    LOOKUP_BELOW_HEAD = 3
    PREDICTION = 4
    GRAMMAR = 5
    FORCED = 6  # The grammar allows nothing else.


class Candidates(NamedTuple):
    """``[B, width]`` arrays."""

    tokens: NDArray[np.int64]
    parents: NDArray[np.int64]
    logprobs: NDArray[np.float32]  # as the drafter states them
    sources: NDArray[np.uint8]

    @classmethod
    def roots(cls, batch: int, width: int) -> Self:
        parents = np.tile(np.arange(width), (batch, 1))
        zeros = np.zeros_like(parents)
        return cls(zeros, parents, zeros.astype(np.float32), zeros.astype(np.uint8))


def merge(head: Candidates, lookup: Candidates, slots: Iterable[int]) -> Candidates:
    """Under each parent the lookup's chances stand, and the head's share what they leave."""
    batch, width = head.tokens.shape
    merged = Candidates.roots(batch, width)
    for at in slots:
        rows: dict[tuple[int, int], int] = {(0, -1): 0}  # by parent and token
        chances = np.zeros((2, 2 * width))
        for own, source in zip(chances, (head, lookup), strict=True):
            places = [0]
            pairs = zip(
                source.parents[at, 1:].tolist(), source.tokens[at, 1:].tolist(), strict=True
            )
            for parent, token in pairs:
                if parent == len(places):
                    break
                places.append(rows.setdefault((places[parent], token), len(rows)))
            own[places[1:]] = np.exp(source.logprobs[at, 1 : len(places)])
        parents, tokens = np.array(list(rows)).T
        by_head, by_lookup = np.nan_to_num(chances[:, : len(rows)])
        has_head, taken = (np.bincount(parents, each)[parents] for each in (by_head, by_lookup))
        logprobs = np.log((by_lookup + (1 - taken).clip(0) * by_head).clip(1e-30, 1))
        sources = np.select(
            [by_lookup == 0, by_head > 0, has_head > 0], list(Source)[:3], Source.LOOKUP_BELOW_HEAD
        )
        tree, kept = prune(Tree(tokens.clip(0), parents), logprobs, nodes=width - 1)
        merged.tokens[at], merged.parents[at] = tree.tokens, tree.parents
        merged.logprobs[at], merged.sources[at] = logprobs[kept], sources[kept]
    return merged
