"""A grammar that an answer must follow, as a mask over the tokens at each point of the text."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

FEW_TOKENS = 12  # If the grammar allows no more than these, each of them is a guess.


class Matcher(Protocol):
    """The part of llguidance's `LLMatcher` that is used."""

    def deep_copy(self) -> Self: ...
    def consume_token(self, token: int, /) -> bool: ...
    def compute_bitmask(self) -> bytes: ...
    def get_error(self) -> str: ...


class GrammarState:
    """The grammar after some text. It never changes, so the rows of a tree can each have one."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._next: dict[int, GrammarState] = {}  # so that an accepted draft's mask is made once

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._next[token] = GrammarState(matcher)
        return self._next[token]

    @cached_property
    def mask(self) -> bytes:
        """A bit for each token that may come next. After an error it is empty."""
        mask = self._matcher.compute_bitmask()
        return b"" if self.error else mask

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def allows(self, token: int) -> bool:
        return 0 <= token < 8 * len(self.mask) and bool(self.mask[token >> 3] >> (token & 7) & 1)

    @cached_property
    def few_tokens(self) -> list[int]:
        """All that may come next, or none if they are many."""
        bits = np.frombuffer(self.mask, np.uint8)
        if np.count_nonzero(bits) > FEW_TOKENS:
            return []
        tokens = np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)).tolist()
        return tokens if len(tokens) <= FEW_TOKENS else []


class Grammar:
    """One request's way through a grammar."""

    def __init__(self, matcher: Matcher) -> None:
        self._state, self._read = GrammarState(matcher.deep_copy()), 0
        # The tokens that the answer has had under each mask. A mask stands for a kind of place,
        # such as the inside of a string, so they tell how that kind of place tends to go on.
        self._chosen: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def state_after(self, answer: list[int]) -> GrammarState:
        """`answer` must begin with that of the last call."""
        for token in answer[self._read :]:
            self._chosen[hash(self._state.mask)][token] += 1
            self._state = self._state.after(token)
        self._read = len(answer)
        return self._state

    def guesses(self, state: GrammarState) -> dict[int, float]:
        """Tokens that may come next, with their chances."""
        chosen = self._chosen.get(hash(state.mask), Counter())
        counts = {token: 1 / len(state.few_tokens) for token in state.few_tokens}
        for token, count in chosen.most_common(3):
            counts[token] = counts.get(token, 0) + count
        total = 1 + chosen.total()
        return {token: count / total for token, count in counts.items()}


def stack_masks(masks: list[bytes | None], vocabulary: int) -> np.ndarray:
    """A line of bits for each. None allows every token."""
    size = (vocabulary + 7) // 8
    lines = (b"\xff" * size if each is None else each[:size].ljust(size, b"\0") for each in masks)
    return np.frombuffer(bytearray().join(lines), np.uint8).reshape(len(masks), size)


def forbidden(masks: list[bytes | None], vocabulary: int) -> Tensor:
    """Booleans on the host, with a line for each mask."""
    bits = np.unpackbits(~stack_masks(masks, vocabulary), 1, vocabulary, "little")
    return torch.from_numpy(bits.view(bool))


def masked(scores: Tensor, bits: Tensor) -> Tensor:
    """`bits` are those of `stack_masks`, on the device. A graph can hold this."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    allowed = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : scores.shape[1]]
    return scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)
