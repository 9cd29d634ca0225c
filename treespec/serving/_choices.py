"""Turns the tokens of one choice into text, reasoning and tool calls, as they arrive."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from treespec.decode._request import Logprob
from treespec.serving._model import ServedModel, Task
from treespec.serving._parsing import Piece, TextParser
from treespec.serving._requests import Query

MIN_LOGPROB = -9999.0  # what OpenAI's API reports in place of minus infinity


@dataclass
class Delta:
    """What a choice gained in one pass or, once extended by later deltas, its whole output."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    # With `echo`, a choice's first delta has the prompt, and perhaps its tokens' logprobs.
    echo: str = ""
    echo_logprobs: list[dict[str, Any]] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        self.echo += later.echo
        self.echo_logprobs += later.echo_logprobs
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
    def __init__(self, index: int, task: Task, query: Query, model: ServedModel) -> None:
        self.task, self.request, self.parser = task, task.request, task.parser
        self.whole, self._ends = Delta(index), {*model.ends_of(query)}
        self.count = 0  # how many of the request's tokens have been parsed
        self.reasoning_tokens = self.passes = 0
        self._query, self._token_bytes = query, model.grammars.token_bytes
        self._added_tokens = model.added_tokens
        # Logprob entries of the tokens for which the parser has not yet returned a piece.
        self._pending_logprobs: list[dict[str, Any]] = []
        self._held = ""  # text that may turn out to be the start of a stop string
        self._has_calls = False

    def read(self, count: int, finish_reason: str | None) -> Delta:
        """Parses the request's new tokens, up to `count` in all, and returns what they add.

        It stops sooner if the choice ends, as at a stop string.
        """
        delta, request = Delta(self.whole.index), self.request
        self.passes += 1
        if self.passes == 1 and self._query.given.get("echo"):
            delta.echo, delta.echo_logprobs = self.task.prompt.text, self._prompt_logprobs()
        if self._query.settings.get("max_new_tokens") == 0:
            count, finish_reason = 0, "length"
        while self.count < count and delta.finish_reason is None:
            token, self.count = request.tokens[self.count], self.count + 1
            # Special tokens are left out of the text, so a stop string that is an added token
            # is matched by its token.
            if self._added_tokens.get(token) in self._query.stops:
                finish_reason = "stop"
                break
            pieces = [] if token in self._ends else self.parser.feed(token)
            self.reasoning_tokens += any(isinstance(each, ReasoningText) for each in pieces)
            if self._query.logprobs is not None:
                self._note_logprob(token, pieces, delta)
            self._add_pieces(pieces, delta)
        if finish_reason and delta.finish_reason is None:
            self._add_pieces(pieces := self.parser.end(), delta)
            self._release_logprobs(pieces, delta, last=0)
            delta.finish_reason = delta.finish_reason or finish_reason
        if delta.finish_reason and self._held:
            delta.pieces.append(self._held)
        if delta.finish_reason == "stop" and self._has_calls:
            delta.finish_reason = "tool_calls"
        return delta

    def _note_logprob(self, token: int, pieces: list[Piece], delta: Delta) -> None:
        """Records the token's logprob, and adds it to the delta once the token proves to be text.

        The tokens of markers, reasoning and tool calls get no entries.
        """
        is_all_text = isinstance(self.parser, TextParser)
        # Clients that score a prompt count back from the end, so there even an EOS has an entry.
        is_shown = token not in self._ends or self._query.scores_prompts
        if has_entry := is_shown and (is_all_text or token not in self._added_tokens):
            self._pending_logprobs.append(self._entry(token, self.request.logprobs[self.count - 1]))
        if is_all_text:
            delta.logprobs += self._pending_logprobs
            self._pending_logprobs = []
        self._release_logprobs(pieces, delta, last=has_entry)

    def _release_logprobs(self, pieces: list[Piece], delta: Delta, last: int) -> None:
        """Text that comes with a call is from the `last` entries, since a call is held back."""
        if kinds := {type(each) for each in pieces if each}:
            pending, self._pending_logprobs = self._pending_logprobs, []
            if str in kinds:
                entries = pending[len(pending) - last :] if len(kinds) > 1 else pending
                delta.logprobs += _without_dropped_space(entries, Delta(0, pieces).text)

    def _prompt_logprobs(self) -> list[dict[str, Any]]:
        if self.task.job is None or self.task.job.scores is None:
            return []
        first, *others = self.task.prompt.ids
        unscored = self._logprob_entry(first, 0) | {"logprob": None, "top_logprobs": None}
        return [unscored, *map(self._entry, others, self.task.job.scores.logprobs)]

    def _entry(self, token: int, found: Logprob) -> dict[str, Any]:
        others = [self._logprob_entry(*each) for each in found.top.items()]
        return self._logprob_entry(token, found.logprob) | {"top_logprobs": others}

    def _add_pieces(self, pieces: list[Piece], delta: Delta) -> None:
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
        """Returns the text that is certain to come before any stop string.

        A suffix that could begin a stop string is held back. A full match finishes the delta.
        """
        text, stops = self._held + new, self._query.stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            self._held, delta.finish_reason = "", "stop"
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "bytes": list(data), "logprob": max(MIN_LOGPROB, logprob)}


def _without_dropped_space(entries: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Leaves out the tokens of whitespace that only set the `text` off from a marker."""
    written = "".join(each["token"] for each in entries)
    dropped = len(written) - len(written.lstrip()) - len(text) + len(text.lstrip())
    ends = accumulate(len(each["token"]) for each in entries)
    return [each for each, end in zip(entries, ends, strict=True) if not 0 < end <= dropped]


def common_tokens(prediction: list[int], answer: list[int]) -> int:
    """Returns the length of the longest common subsequence, by the bit-parallel algorithm."""
    places: dict[int, int] = {}
    for at, token in enumerate(answer):
        places[token] = places.get(token, 0) | 1 << at
    unmatched = everything = (1 << len(answer)) - 1
    for token in prediction:
        matches = unmatched & places.get(token, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & everything
    return len(answer) - unmatched.bit_count()
