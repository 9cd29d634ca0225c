"""One of a request's answers, as its tokens come in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from treespec.decode._request import Request
from treespec.serving._parsing import Parser, Piece
from treespec.serving._requests import Query

LEAST_LOGPROB = -9999.0  # as OpenAI writes minus infinity


@dataclass
class Delta:
    """A part of one choice, or the whole of it."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason

    @property
    def text(self) -> str:
        return "".join(each for each in self.pieces if type(each) is str)

    @property
    def reasoning(self) -> str:
        return "".join(each for each in self.pieces if isinstance(each, ReasoningText))

    @property
    def calls(self) -> list[ToolCall]:
        return [each for each in self.pieces if isinstance(each, ToolCall)]


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        query: Query,
        parser: Parser,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self.request, self.parser, self.whole = request, parser, Delta(index)
        self.tokens = self.reasoning_tokens = self.passes = 0
        self._query, self._token_bytes = query, token_bytes
        self._held = ""  # text that may turn out to be the start of a stop string
        self._has_calls = False

    def read(self, count: int, finish_reason: str | None) -> Delta:
        """Reads up to the request's first `count` tokens, or to where a stop ends the choice."""
        delta, request = Delta(self.whole.index), self.request
        self.passes += 1
        while self.tokens < count and delta.finish_reason is None:
            token = request.tokens[self.tokens]
            if self._query.logprobs is not None and token not in request.end_tokens:
                logprob, top = request.logprobs[self.tokens]
                others = [self._entry(*each) for each in top.items()]
                delta.logprobs.append(self._entry(token, logprob) | {"top_logprobs": others})
            pieces = self.parser.feed(token)
            self.tokens += 1
            self.reasoning_tokens += any(isinstance(each, ReasoningText) for each in pieces)
            self._take(pieces, delta)
        if finish_reason and delta.finish_reason is None:
            self._take(self.parser.end(), delta)
            delta.finish_reason = delta.finish_reason or finish_reason
        if delta.finish_reason and self._held:
            delta.pieces.append(self._held)
        if delta.finish_reason == "stop" and self._has_calls:
            delta.finish_reason = "tool_calls"
        return delta

    def _take(self, pieces: list[Piece], delta: Delta) -> None:
        for piece in pieces:
            if delta.finish_reason:
                return
            if isinstance(piece, ToolCall):
                self._has_calls = True
                is_last = not self._query.given.get("parallel_tool_calls", True)
                delta.finish_reason = "stop" if is_last and not self._query.required_tools else None
            elif not isinstance(piece, ReasoningText):
                piece = self._before_stop(piece, delta)
            delta.pieces += [piece] if piece else []

    def _before_stop(self, new: str, delta: Delta) -> str:
        """The text that is sure to come before any stop string."""
        text, stops = self._held + new, self._query.stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            self._held, delta.finish_reason = "", "stop"
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "bytes": list(data), "logprob": max(LEAST_LOGPROB, logprob)}


def common_tokens(prediction: list[int], answer: list[int]) -> int:
    """The length of their longest common subsequence, by the bit-parallel method."""
    places: dict[int, int] = {}
    for at, token in enumerate(answer):
        places[token] = places.get(token, 0) | 1 << at
    unmatched = everything = (1 << len(answer)) - 1
    for token in prediction:
        matches = unmatched & places.get(token, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & everything
    return len(answer) - unmatched.bit_count()
