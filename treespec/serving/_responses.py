"""Formats answers for the Responses API: a list of output items, and the events that build it."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from treespec.serving._answers import Answer
from treespec.serving._checks import RequestError
from treespec.serving._completions import Json, call_id, event
from treespec.serving._parsing import AnswerError, Piece

Event = tuple[str, Json]  # the event's type without the prefix "response.", and its fields


class Response:
    def __init__(self, answer: Answer) -> None:
        self.answer, self._items = answer, list[Json]()
        self._logprobs: list[Json] = []  # entries not yet attached to any output text

    async def whole(self) -> Json:
        *_, (_, last) = [each async for each in self._events()]
        response: Json = last["response"]
        return response

    async def events(self) -> AsyncIterator[str]:
        numbers = count()

        def format_event(kind: str, fields: Json) -> str:
            found = {"type": f"response.{kind}", "sequence_number": next(numbers)} | fields
            return f"event: response.{kind}\n{event(found)}"

        try:
            async for each in self._events():
                yield format_event(*each)
        except (AnswerError, RequestError) as error:
            problem = {"code": "server_error", "message": str(error)}
            yield format_event("failed", {"response": self._object("failed") | {"error": problem}})

    async def _events(self) -> AsyncIterator[Event]:
        for kind in "created", "in_progress":
            yield kind, {"response": self._object("in_progress")}
        async for delta in self.answer.deltas():
            self._logprobs += delta.logprobs
            for piece in delta.pieces:
                for each in self._add(piece):
                    yield each
        for each in self._close_item() if self._items else self._empty_message():
            yield each
        usage = self.answer.usage()
        is_cut = delta.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        response = self._object(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        yield status, {"response": response}

    def _object(self, status: str) -> Json:
        answer, given = self.answer, self.answer.query.given
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": answer.created,
            "model": answer.name,
            "status": status,
            "output": self._items,
            "tools": [{"type": "function"} | each["function"] for each in given.get("tools", ())],
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": given.get("parallel_tool_calls", True),
        }

    def _add(self, piece: Piece) -> Iterator[Event]:
        if isinstance(piece, ToolCall):
            yield from self._open_item(
                "function_call", call_id=call_id(), name=piece.name, arguments=""
            )
            self._items[-1]["arguments"] = piece.arguments
            yield self._item_event("function_call_arguments.delta", delta=piece.arguments)
            return
        is_reasoning = isinstance(piece, ReasoningText)
        if not self._items or self._items[-1]["type"] != (
            "reasoning" if is_reasoning else "message"
        ):
            yield from self._open_text(is_reasoning)
        part, event_fields = self._items[-1]["content"][0], {}
        part["text"] += piece
        if not is_reasoning:
            event_fields["logprobs"], self._logprobs = self._logprobs, []
            part["logprobs"] += event_fields["logprobs"]
        yield self._item_event(
            f"{part['type']}.delta", content_index=0, delta=piece, **event_fields
        )

    def _empty_message(self) -> Iterator[Event]:
        yield from self._open_text(False)
        yield from self._close_item()

    def _open_text(self, is_reasoning: bool) -> Iterator[Event]:
        part: Json
        if is_reasoning:
            yield from self._open_item("reasoning", summary=[], content=[])
            part = {"type": "reasoning_text", "text": ""}
        else:
            yield from self._open_item("message", role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._items[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _open_item(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self._items:
            yield from self._close_item()
        name = f"{kind}_{self.answer.id}_{len(self._items)}"
        self._items.append({"id": name, "type": kind, "status": "in_progress"} | fields)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _close_item(self) -> Iterator[Event]:
        item = self._items[-1]
        if item["type"] == "function_call":
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        for part in item.get("content", ()):
            event_fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **event_fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
        item["status"] = "completed"
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _item_event(self, kind: str, **fields: Any) -> Event:
        return kind, {
            "item_id": self._items[-1]["id"],
            "output_index": len(self._items) - 1,
        } | fields
