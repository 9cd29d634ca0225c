"""Decides how much of a cached prefix a request may reuse.

A cache hit shows in `usage` and in the timing, and so tells a client that someone has sent that
text. A client may therefore reuse only text that it has proved it knows, by sending the messages of
an earlier turn together with that turn's answer. If it leaves the answer's reasoning out, it has
proved that it knows only that turn's prompt.
"""

import hashlib
import json
from collections import OrderedDict
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from treespec.engine._jobs import Job
from treespec.engine._prefixes import common_prefix
from treespec.serving._choices import Delta
from treespec.serving._messages import Message, read_arguments
from treespec.serving._requests import Query


class _CachedTurn(NamedTuple):
    # The turn's cache key: the index of the API key, and then a serial number for each turn of the
    # chat, up to and including this turn.
    lineage: tuple[int, ...]
    text: np.ndarray  # the tokens of the turn's prompt and answer
    prompt_tokens: int
    reasoning: str


class Transcript:
    """Digests of a request's messages, by which the earlier turns of its chat are recognised."""

    def __init__(self, key: int, query: Query) -> None:
        self.key, self.is_chat, self._hash = key, bool(query.messages), hashlib.sha256()
        # For each assistant message: the digest of the chat up to and including that message, and
        # the message's reasoning, which only later digests cover.
        self.earlier: list[tuple[bytes, str]] = []
        _add_to_hash(self._hash, [key, query.tools, query.template_variables])
        for message in query.messages:
            reasoning = message.get("reasoning_content", "").strip()
            _add_to_hash(self._hash, _stable_parts(message))
            if message["role"] == "assistant":
                self.earlier.append((self._hash.digest(), reasoning))
            _add_to_hash(self._hash, reasoning)

    def with_answer(self, answer: Delta) -> bytes:
        """Returns the digest that a later request will have if it sends this answer back."""
        extended = self._hash.copy()
        calls = [[each.name, read_arguments(each.arguments)] for each in answer.calls]
        _add_to_hash(extended, ["assistant", None, None, answer.text.strip(), [], calls])
        return extended.digest()


class Conversations:
    def __init__(self, capacity: int, *, shares_any_prefix: bool) -> None:
        """Remembers the last `capacity` turns. With a capacity of 0, no prefix is reused.

        With `shares_any_prefix`, turns do not matter: requests that have the same API key may reuse
        any prefix that they have in common.
        """
        self._capacity, self._shares_any_prefix = capacity, shares_any_prefix
        self._turns: OrderedDict[bytes, _CachedTurn] = OrderedDict()
        self._numbers = count()

    def assign_cache_keys(self, transcript: Transcript, jobs: list[Job]) -> None:
        lineage: tuple[int, ...] = (transcript.key,)
        known = 0
        for digest, reasoning in reversed(transcript.earlier):
            if turn := self._turns.get(digest):
                proved = None if reasoning == turn.reasoning else turn.prompt_tokens
                lineage, known = turn.lineage, common_prefix(turn.text[:proved], jobs[0].prompt)
                break
        for job in jobs:
            if self._shares_any_prefix:
                job.cache_key = (transcript.key,)
            elif self._capacity and transcript.is_chat:
                job.cache_key = (*lineage, next(self._numbers))
                # The cache of any later turn of the same chat also holds the earlier turn's text.
                # So each cache key that starts with this lineage qualifies.
                job.may_reuse = lambda key: known * (key[: len(lineage)] == lineage)

    def remember(self, transcript: Transcript, job: Job, answer: Delta) -> None:
        if job.may_reuse is not None and isinstance(job.cache_key, tuple):
            digest = transcript.with_answer(answer)
            self._turns.pop(digest, None)
            self._turns[digest] = _CachedTurn(
                job.cache_key, job.text(), len(job.prompt), answer.reasoning
            )
            if len(self._turns) > self._capacity:
                self._turns.popitem(last=False)


def _stable_parts(message: Message) -> list[Any]:
    """Returns the parts of a message that stay the same when a client sends an answer back."""
    text = "".join(part.get("text", "") for part in message["content"]).strip()
    media = [part["url"] for part in message["content"] if "url" in part]
    functions = [each["function"] for each in message.get("tool_calls", ())]
    sender = [message.get(each) for each in ("role", "name", "tool_call_id")]
    return [*sender, text, media, [[f["name"], f["arguments"]] for f in functions]]


def _add_to_hash(digest: Any, value: Any) -> None:
    digest.update(json.dumps(value, sort_keys=True).encode())
