"""A request: its tokens, how they are chosen, and where they stop."""

from collections.abc import Set
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treespec.decode._devices import HOST
from treespec.decode._grammar import Grammar, forbidden
from treespec.decode._noise import NoiseAhead


class Rule(IntEnum):
    GREEDY = 0
    SEEDED = 1  # The core samples, by the request's seed and the token's position.
    TORCH = 2  # A torch generator samples, as in transformers.


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """The common sampling settings, which the loop applies to many requests at once."""

    rule: Rule = Rule.GREEDY
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0  # the repetition penalty
    # the prompt tokens that `penalty` applies to
    penalised: list[int] = field(default_factory=list)
    seed: int = 0  # the seed's 64 bits, as a signed number
    generator: torch.Generator | None = None  # None means torch's default generator on `device`
    device: torch.device = HOST


class Logprob(NamedTuple):
    """The model's own log-probabilities for one token, before any setting has changed them."""

    logprob: float
    top: dict[int, float]  # the likeliest tokens at that position, best first


@dataclass(kw_only=True, eq=False, repr=False)
class Request:
    """One text that is being decoded. Only the engine writes to it."""

    tokens: list[int] = field(default_factory=list)
    """The new tokens."""
    finish_reason: str | None = None
    """None until it ends, and then "stop", "length", "abort" or "error"."""
    error: BaseException | None = None
    """What ended it, if the reason is "error"."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the cache, and so needed no prefill."""
    logprobs: list[Logprob] = field(default_factory=list)
    """One for each of the new tokens, if they were asked for."""

    # The tokens that a drafter may copy from: an encoder's input text, if any, and then the prompt
    # without its padding.
    prompt: list[int]
    limit: int  # the most new tokens
    end_tokens: Set[int]
    sampling: Sampling
    group: "Group | None" = None
    grammar: Grammar | None = None
    prediction: list[int] | None = None
    top_logprobs: int | None = None  # With None, it keeps no `logprobs`.
    noise: NoiseAhead | None = None  # set by a drafter that samples as the request will
    slot: int = -1

    def __repr__(self) -> str:
        return f"<Request with {len(self.tokens)} new tokens, finish_reason={self.finish_reason!r}>"

    @property
    def takes_rows(self) -> bool:
        """Whether the request still has rows in a step.

        In lockstep, a request that has ended emits padding until its whole group has ended.
        """
        return self.finish_reason is None or (self.group is not None and not self.group.is_done)

    def note_logprobs(self, logits: Tensor) -> None:
        """Extends `logprobs`. `logits` has a row for each token that has no entry there yet."""
        assert self.top_logprobs is not None
        tokens = torch.tensor(self.tokens[len(self.logprobs) :], device=logits.device)
        logprobs = logits.float().log_softmax(-1)
        best, best_tokens = logprobs.topk(min(self.top_logprobs, logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        for logprob, *top in zip(chosen.tolist(), best_tokens.tolist(), best.tolist(), strict=True):
            self.logprobs.append(Logprob(logprob, dict(zip(*top, strict=True))))

    def append(self, token: int) -> bool:
        """Appends a token to a request that is not in lockstep. Returns whether it was added."""
        if self.group is not None:
            return bool(self.group.append([self], [token]))
        self.tokens.append(token)
        self.finish_reason = self.reason_to_end()
        return True

    def reason_to_end(self) -> str | None:
        if self.tokens[-1] in self.end_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def end(self, reason: str, error: BaseException | None = None) -> None:
        """Ends the request early, and its group with it.

        If the request has already finished, its reason stays, unless this call brings its first
        error.
        """
        if self.group is not None:
            self.group.is_done = True
        if self.finish_reason is None or (error is not None and self.error is None):
            self.error = error  # set first, as another thread may be polling `finish_reason`
            self.finish_reason = reason


@dataclass(kw_only=True, eq=False)
class Group:
    """The logits processors and stopping criteria of one request, or of a batch in lockstep.

    They get exactly the calls that plain decoding would make. If one of them raises an error, all
    of the group's requests end.
    """

    input_ids: Tensor
    processors: Any
    criteria: Any
    # The token that pads a stopped request. With None, it decodes on until the whole group stops.
    pad: int | None
    scores: tuple[Tensor, ...] | None = None  # None unless the caller asked for them
    logits: tuple[Tensor, ...] | None = None
    # The processors that `Sampling` replaces. They are still applied to the scores that are kept.
    warpers: Any = None
    is_done: bool = False
    _reasons: dict[int, str] = field(default_factory=dict)  # finish reasons, by the member's index

    @property
    def in_lockstep(self) -> bool:
        return len(self.input_ids) > 1

    @property
    def needs_each_token(self) -> bool:
        """Whether the host must see a token before the next one can be chosen."""
        keeps = self.scores is not None or self.logits is not None
        return bool(self.processors) or keeps or self.in_lockstep

    def process(self, members: list[Request], logits: Tensor) -> Tensor | None:
        """Applies grammars and logits processors. Returns the scores, or None after an error.

        `logits` is ``[members, V]``, and must be a copy, since processors may write to it.
        """
        logits = logits.to(dtype=torch.float32, device=self.input_ids.device)
        try:
            scores: Tensor = self.processors(self.input_ids, within_grammars(members, logits))
            if not isinstance(scores, Tensor) or scores.shape != logits.shape:
                raise TypeError(
                    f"logits processors must return a tensor of shape {tuple(logits.shape)}, "
                    f"got {getattr(scores, 'shape', scores)!r:.60} ({type(scores).__name__})"
                )
        except Exception as error:
            fail(members, error)
            return None
        if self.scores is not None:
            self.scores += (self.warpers(self.input_ids, scores) if self.warpers else scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return scores if scores.is_floating_point() else scores.float()

    def append(self, members: list[Request], chosen: list[int]) -> list[int]:
        """Appends a token to each running member, and applies the stopping criteria.

        Returns the tokens, with padding for members that had ended, or [] after an error.
        """
        pairs = zip(members, chosen, strict=True)
        tokens = [(self.pad or 0) if each.finish_reason else token for each, token in pairs]
        stops = [False] * len(tokens)
        if self.processors or self.criteria or self.warpers:
            column = self.input_ids.new_tensor(tokens)[:, None]
            self.input_ids = torch.cat([self.input_ids, column], 1)
        try:
            stops = self.criteria(self.input_ids, self.scores).tolist() if self.criteria else stops
        except Exception as error:
            fail(members, error)
            return []
        for at, request in enumerate(members):
            if request.finish_reason is None:
                request.tokens.append(tokens[at])
                if reason := "stop" if stops[at] else request.reason_to_end():
                    self._reasons.setdefault(at, reason)
        self.is_done = len(self._reasons) == len(members)
        if self.is_done or self.pad is not None:
            for at, reason in self._reasons.items():
                members[at].finish_reason = reason
        return tokens


def within_grammars(requests: list[Request], logits: Tensor) -> Tensor:
    """Rules out, in each request's row, the tokens that its grammar forbids next."""
    masks = [
        each.grammar.state_after(each.tokens).mask
        if each.grammar and not each.finish_reason
        else None
        for each in requests
    ]
    if all(each is None for each in masks):
        return logits
    return logits.masked_fill(forbidden(masks, logits.shape[1]).to(logits.device), -torch.inf)


def fail(requests: list[Request], error: BaseException) -> None:
    for request in requests:
        request.end("error", error)
