"""Formats answers for OpenAI's chat completion and text completion APIs."""

import json
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate
from typing import Any

from treespec.serving._answers import Answer
from treespec.serving._checks import RequestError
from treespec.serving._choices import Delta
from treespec.serving._errors import describe
from treespec.serving._parsing import AnswerError

Json = dict[str, Any]


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def call_id() -> str:
    """Returns a new tool call id. Mistral's chat templates require nine letters and digits."""
    return uuid.uuid4().hex[:9]


class Completion:
    """An answer in the text completion API. The chat API's subclass formats choices differently."""

    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, answer: Answer) -> None:
        self.answer, self.query = answer, answer.query
        self._begun: set[int] = set()
        # How many characters and tool calls have been sent so far, by the index of the choice.
        self._characters, self._calls = Counter[int](), Counter[int]()

    async def whole(self) -> Json:
        choices = [self._choice(each, is_whole=True) for each in await self.answer.whole()]
        return self._object(self.WHOLE, choices) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for delta in self.answer.deltas():
                # OpenAI's client fails unless the choices begin in order. So first send an empty
                # delta for each earlier choice that has not begun.
                for each in (*map(Delta, range(len(self._begun), delta.index)), delta):
                    yield event(self._object(self.CHUNK, [self._choice(each, is_whole=False)]))
            if self.query.given.get("stream_options", {}).get("include_usage"):
                yield event(self._object(self.CHUNK, []) | {"usage": self._usage()})
        except (AnswerError, RequestError) as error:
            yield event({"error": describe(error)[1]})
        yield "data: [DONE]\n\n"

    def _object(self, kind: str, choices: list[Json]) -> Json:
        answer = self.answer
        found = {"id": f"{self.ID}-{answer.id}", "object": kind, "created": answer.created}
        return found | {"model": answer.name, "choices": choices}

    def _usage(self) -> Json:
        usage = self.answer.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": usage.predicted,
                "rejected_prediction_tokens": usage.mispredicted,
            },
        }

    def _choice(self, delta: Delta, *, is_whole: bool) -> Json:
        found = self._content(delta, is_whole, delta.index not in self._begun)
        self._begun.add(delta.index)
        logprobs = None if self.query.logprobs is None else self._logprobs(delta)
        return {
            "index": delta.index,
            **found,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _content(self, delta: Delta, is_whole: bool, is_first: bool) -> Json:
        return {"text": delta.echo + delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        lengths = (len(each["token"]) for each in delta.logprobs)
        start, entries = len(self.answer.prompt(delta.index)), delta.echo_logprobs + delta.logprobs
        *offsets, end = accumulate(lengths, initial=start + self._characters[delta.index])
        self._characters[delta.index] = end - start
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "top_logprobs": [*map(_alternatives, entries)],
            "text_offset": [*_offsets(delta.echo, delta.echo_logprobs), *offsets],
        }


def _alternatives(entry: Json) -> Json | None:
    """Tokens that are parts of characters look alike. The likeliest of them stands for all."""
    if entry["top_logprobs"] is None:
        return None
    found: Json = {}
    for each in *entry["top_logprobs"], entry:
        found.setdefault(each["token"], each["logprob"])
    return found


def _offsets(text: str, entries: list[Json]) -> Iterator[int]:
    """Yields where each token starts. A tokenizer may add a token or a space to the text."""
    data, at, characters = text.encode(), 0, 0
    for token in (bytes(each["bytes"]) for each in entries):
        yield characters
        found = next(each for each in (token, token[1:], b"") if data.startswith(each, at))
        at, characters = at + len(found), characters + sum(byte >> 6 != 2 for byte in found)


class ChatCompletion(Completion):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta, is_whole: bool, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        calls = [
            {"id": call_id(), "type": "function", "function": vars(call)}
            | ({} if is_whole else {"index": at})
            for at, call in enumerate(delta.calls, self._calls[delta.index])
        ]
        self._calls[delta.index] += len(calls)
        parts = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
        return {"message" if is_whole else "delta": message | {k: v for k, v in parts.items() if v}}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": delta.logprobs, "refusal": None}
