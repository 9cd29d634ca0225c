"""A grammar that an answer must follow, as a mask over the tokens at each point of the text."""

from collections import Counter, defaultdict
from collections.abc import Set
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

FEW_TOKENS = 12  # If the grammar allows at most this many tokens, each of them is drafted.


class Matcher(Protocol):
    """The part of llguidance's `LLMatcher` that is used."""

    def deep_copy(self) -> Self: ...
    def consume_token(self, token: int, /) -> bool: ...
    def compute_bitmask(self) -> bytes: ...
    def get_error(self) -> str: ...


class GrammarState:
    """The grammar's state after some text. It is immutable, so each row of a tree can have one."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        # Successors are cached, so that the mask of a drafted token is not computed again once the
        # token is accepted.
        self._next: dict[int, GrammarState] = {}

    def after(self, token: int) -> "GrammarState":
        if token not in self._next:
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._next[token] = GrammarState(matcher)
        return self._next[token]

    @cached_property
    def mask(self) -> bytes:
        """A bit for each token, set if the token may come next. It is empty after an error."""
        mask = self._matcher.compute_bitmask()
        return b"" if self.error else mask

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def allows(self, token: int) -> bool:
        return 0 <= token < 8 * len(self.mask) and bool(self.mask[token >> 3] >> (token & 7) & 1)

    @cached_property
    def few_tokens(self) -> list[int]:
        """The tokens that may come next, or an empty list if there are more than `FEW_TOKENS`."""
        bits = np.frombuffer(self.mask, np.uint8)
        if np.count_nonzero(bits) > FEW_TOKENS:
            return []
        tokens = np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)).tolist()
        return tokens if len(tokens) <= FEW_TOKENS else []


class Grammar:
    """Tracks one request's state in a grammar, and guesses its next tokens."""

    def __init__(self, matcher: Matcher) -> None:
        self._state, self._tokens_read = GrammarState(matcher.deep_copy()), 0
        # For the hash of each mask, how often the answer chose each token under it. A mask
        # identifies a kind of position, such as the inside of a string, so these counts predict
        # what comes next at other such positions.
        self._counts_by_mask: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def check_ends(self, end_tokens: Set[int]) -> None:
        """Raises if the EOS tokens, with which the grammar ends a text, would not end the request.

        A matcher does not tell them, but once it has failed it allows nothing else.
        """
        failed = self._state.after(2**32 - 1)._matcher.compute_bitmask()
        own = np.flatnonzero(np.unpackbits(np.frombuffer(failed, np.uint8), bitorder="little"))
        if end_tokens and own.size and end_tokens.isdisjoint(own.tolist()):
            raise ValueError(
                f"grammar ends a text with token {own[0]}, but eos_token_id is "
                f"{sorted(end_tokens)}; give llguidance's tokenizer that eos_token"
            )

    def state_after(self, answer: list[int]) -> GrammarState:
        """Returns the state after `answer`, which must extend the previous call's `answer`."""
        for token in answer[self._tokens_read :]:
            self._counts_by_mask[hash(self._state.mask)][token] += 1
            self._state = self._state.after(token)
        self._tokens_read = len(answer)
        return self._state

    def guesses(self, state: GrammarState) -> dict[int, float]:
        """Returns likely next tokens, with their estimated probabilities."""
        chosen = self._counts_by_mask.get(hash(state.mask), Counter())
        counts = {token: 1 / len(state.few_tokens) for token in state.few_tokens}
        for token, count in chosen.most_common(3):
            counts[token] = counts.get(token, 0) + count
        total = 1 + chosen.total()
        return {token: count / total for token, count in counts.items()}


def stack_masks(masks: list[bytes | None], vocabulary: int) -> np.ndarray:
    """Stacks the masks into a ``[masks, ceil(V / 8)]`` array of bytes. None allows every token."""
    size = (vocabulary + 7) // 8
    lines = (b"\xff" * size if each is None else each[:size].ljust(size, b"\0") for each in masks)
    return np.frombuffer(bytearray().join(lines), np.uint8).reshape(len(masks), size)


def forbidden(masks: list[bytes | None], vocabulary: int) -> Tensor:
    """Returns ``[masks, V]`` booleans on the host, true where a mask rules the token out."""
    bits = np.unpackbits(~stack_masks(masks, vocabulary), 1, vocabulary, "little")
    return torch.from_numpy(bits.view(bool))


def masked(scores: Tensor, bits: Tensor) -> Tensor:
    """Returns the scores with -inf for forbidden tokens. A CUDA graph can capture this.

    `bits` is the result of `stack_masks`, on the device.
    """
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    allowed = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : scores.shape[1]]
    return scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)
