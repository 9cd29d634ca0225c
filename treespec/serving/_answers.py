"""Runs a checked request through the engine, and yields the deltas of its choices."""

import asyncio
import copy
import json
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from transformers.cli.serving.utils import ToolCall

from treespec.decode._request import Request
from treespec.engine._jobs import TooLongToScore
from treespec.serving._checks import RequestError
from treespec.serving._choices import Choice, Delta, common_tokens
from treespec.serving._conversations import Conversations, Transcript
from treespec.serving._lanes import SMALL_BYTES, Lane
from treespec.serving._messages import Message, read_arguments, text_part
from treespec.serving._metrics import Metrics
from treespec.serving._model import Prepared, ServedModel, logger
from treespec.serving._model_thread import ModelThread
from treespec.serving._parsing import AnswerError, Piece
from treespec.serving._plain import decode_plainly
from treespec.serving._prompts import Encoder
from treespec.serving._requests import Query
from treespec.serving._trials import unenforceable

SCHEMA_THREADS = 4


class Usage(NamedTuple):
    """A request's token counts, over all its choices."""

    prompt: int
    cached: int
    generated: int
    reasoning: int
    predicted: int  # tokens of the prediction that are also in the answer
    mispredicted: int


class Service:
    """The state that all requests share: the model, its runner, past turns and the metrics."""

    def __init__(self, model: ServedModel, conversations: Conversations) -> None:
        self.model, self.conversations = model, conversations
        self.model_thread = ModelThread(model.engine, model.max_batch)
        self.metrics, self.schema_threads = (
            Metrics(self.model_thread),
            ThreadPoolExecutor(SCHEMA_THREADS),
        )
        self.small_lane = Lane(Encoder(copy.deepcopy(model.processor), model.format))
        self.large_lane = Lane(Encoder(model.processor, model.format))

    @asynccontextmanager
    async def answer(self, query: Query, key: int, arrival: float) -> AsyncIterator["Answer"]:
        """Prepares the query, starts decoding it, and yields its `Answer`.

        `key` is the index of the client's API key. Leaving the context stops any decoding.
        """
        model, grammar = self.model, None
        has_media = any("url" in part for each in query.messages for part in each["content"])
        lane = self.large_lane if has_media or query.size > SMALL_BYTES else self.small_lane
        prompts, transcript = await lane.run(
            query.size, lambda encoder: (model.encode(query, encoder), Transcript(key, query))
        )
        if query.grammar_field or query.strict_tools:
            grammar = await asyncio.get_running_loop().run_in_executor(
                self.schema_threads, model.grammars.for_answer, query, prompts[0].ids
            )
        # A size of 0 puts it first, so that few requests wait with their media in memory.
        prepared = await lane.run(0, partial(model.prepare, query, prompts, grammar))
        answer = Answer(self, query, prepared, transcript, arrival)
        try:
            answer.start()
            yield answer
        finally:
            answer.close()


class Answer:
    """The decoding of one query, with all its choices, as the event loop sees it."""

    def __init__(
        self,
        service: Service,
        query: Query,
        prepared: Prepared,
        transcript: Transcript,
        arrival: float,
    ) -> None:
        self.query, self.name = query, service.model.served.name
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self._service, self._prepared, self._transcript = service, prepared, transcript
        self._arrival, self._loop = arrival, asyncio.get_running_loop()
        self._progress: asyncio.Queue[tuple[Request, int, str | None]] = asyncio.Queue()
        self._retried_tokens, self._strict_tools = 0, query.strict_tools
        self._choices = {
            task.request: Choice(at, task, query, service.model)
            for at, task in enumerate(prepared.tasks)
        }

    def start(self) -> None:
        service, tasks = self._service, self._prepared.tasks
        if jobs := [each.job for each in tasks if each.job]:
            service.conversations.assign_cache_keys(self._transcript, jobs)
            service.model_thread.start(jobs, self._listen)
        else:
            self._decode_plainly(0)

    def _decode_plainly(self, index: int) -> None:
        """Queues one choice. The next is queued when it ends, behind other clients' work."""
        model_thread, model = self._service.model_thread, self._service.model.model
        for task in self._prepared.tasks[index : index + 1]:
            if task.request.finish_reason is None:
                given = model, task.request, task.plain_keywords, self._listen
                future = model_thread.call(partial(decode_plainly, *given))
                future.add_done_callback(lambda _: self._decode_plainly(index + 1))

    def prompt(self, index: int) -> str:
        """Returns the text that a choice of a text completion goes on from."""
        return self._prepared.tasks[index].prompt.text

    def _listen(self, request: Request) -> None:
        """Reports a request's progress from the model's thread to the event loop.

        The token count and the finish reason are read here, because the request may have advanced
        by the time that the event loop handles the report.
        """
        progress = request, len(request.tokens), request.finish_reason
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._progress.put_nowait, progress)

    async def deltas(self) -> AsyncIterator[Delta]:
        metrics, choices = self._service.metrics, self._choices.values()
        while not all(each.whole.finish_reason for each in choices):
            request, count, finish_reason = await self._progress.get()
            # A choice that has met a stop string ends before the engine has aborted its request.
            if (choice := self._choices[request]).whole.finish_reason:
                continue
            if finish_reason == "error":
                raise self._failure(request)
            if not any(each.passes for each in choices):
                metrics.first_token.observe(time.monotonic() - self._arrival)
                metrics.prompt_tokens.inc(self._prepared.prompt_tokens)
                metrics.cached_tokens.inc(request.cached_tokens)
            metrics.tokens_per_pass.observe(count - choice.count)
            metrics.generated_tokens.inc(count - choice.count)
            delta = choice.read(count, finish_reason)
            delta.pieces = [await self._enforce_strict_schema(each) for each in delta.pieces]
            if delta.finish_reason == "tool_calls" and not (choice.whole.calls or delta.calls):
                delta.finish_reason = "stop"
            choice.whole.extend(delta)
            if delta.finish_reason:
                self._finish(choice, delta.finish_reason)
            if delta.pieces or delta.logprobs or delta.echo or delta.finish_reason:
                yield delta

    async def whole(self) -> list[Delta]:
        async for _ in self.deltas():
            pass
        return [each.whole for each in self._choices.values()]

    def _failure(self, request: Request) -> Exception:
        """Returns the error for the client, which is a 400 if the request itself is at fault."""
        if isinstance(request.error, TooLongToScore):
            return RequestError("echo", str(request.error))
        if request.grammar and (problem := request.grammar.state_after(request.tokens).error):
            return unenforceable(self.query.grammar_field or "", problem)
        logger.error("treespec: a request failed", exc_info=request.error)
        return AnswerError(f"decoding failed: {request.error}")

    def usage(self) -> Usage:
        choices, prediction = self._choices.values(), self._prepared.prediction
        texts = [each.request.tokens[: each.count] for each in choices if prediction]
        predicted = sum(common_tokens(prediction, each) for each in texts)
        return Usage(
            self._prepared.prompt_tokens,
            max(each.request.cached_tokens for each in choices),
            sum(each.count for each in choices) + self._retried_tokens,
            sum(each.reasoning_tokens for each in choices),
            predicted,
            len(prediction) * len(choices) - predicted,
        )

    def close(self) -> None:
        for choice in self._choices.values():
            if not choice.whole.finish_reason:
                self._finish(choice, "error" if choice.request.error else "abort")

    def _finish(self, choice: Choice, reason: str) -> None:
        service, job = self._service, choice.task.job
        if job is None:
            choice.request.end("abort")
        elif choice.whole.finish_reason:
            service.conversations.remember(self._transcript, job, choice.whole)
        service.model_thread.abort(choice.request)
        service.metrics.answers.labels(reason).inc()
        logger.info(
            "treespec: %d tokens in %d passes: %.2f tokens a pass, %.1f tokens a second (%s)",
            choice.count,
            choice.passes,
            choice.count / max(1, choice.passes),
            choice.count / (time.monotonic() - self._arrival),
            reason,
        )

    async def _enforce_strict_schema(self, piece: Piece) -> Piece:
        """Returns the piece, or a new call if the piece is a call that breaks a `strict` schema.

        A model writes tool calls in its own format, for which the server has no grammar. So a call
        is checked afterwards. If its arguments break the schema, the model is told so, and writes
        the call again with that schema enforced. If there is no room for that, the call is text.
        """
        service, loop = self._service, self._loop
        if not isinstance(piece, ToolCall) or piece.name not in self._strict_tools:
            return piece
        arguments, fits = read_arguments(piece.arguments), service.model.grammars.trials.fits
        schema = self._strict_tools[piece.name]
        if await loop.run_in_executor(service.schema_threads, fits, schema, arguments):
            return piece
        tools = [each for each in self.query.tools if each["function"]["name"] == piece.name]
        messages = [*self.query.messages, *_rejection(piece)]
        given = self.query.given | {"ignore_eos": False}
        query = replace(self.query, given=given, messages=messages, required_tools=tools)
        query = replace(query, choices=1, logprobs=None, stops=[])
        with suppress(RequestError):
            async with service.answer(query, self._transcript.key, time.monotonic()) as retry:
                (found,) = await retry.whole()
            self._retried_tokens += retry.usage().generated
            if found.calls:
                return found.calls[0]
        return json.dumps({"name": piece.name, "arguments": arguments})


def _rejection(call: ToolCall) -> list[Message]:
    """Returns two messages: the call, and a tool's reply that its arguments are wrong."""
    function = {"name": call.name, "arguments": read_arguments(call.arguments)}
    tool_call = {"id": "rejected0", "type": "function", "function": function}
    reply = text_part("The arguments do not fit the schema. Call it again.")
    return [
        {"role": "assistant", "content": [], "tool_calls": [tool_call], "field": "tools"},
        {"role": "tool", "tool_call_id": tool_call["id"], "content": [reply], "field": "tools"},
    ]
