"""Answers as the Responses API gives them: a list of items, and events that build it."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from treespec.serving._answers import Answer
from treespec.serving._completions import Json, call_id, event
from treespec.serving._parsing import AnswerError, Piece

Event = tuple[str, Json]  # its type without "response.", and its fields


class Response:
    def __init__(self, answer: Answer) -> None:
        self.answer, self._items = answer, list[Json]()
        self._logprobs: list[Json] = []  # those that no text has taken yet

    async def whole(self) -> Json:
        *_, (_, last) = [each async for each in self._events()]
        response: Json = last["response"]
        for item in self._items if self.answer.is_parsed else ():
            for part in item.get("content", ()):
                part["text"] = part["text"].strip()
        return response

    async def events(self) -> AsyncIterator[str]:
        numbers = count()

        def written(kind: str, fields: Json) -> str:
            found = {"type": f"response.{kind}", "sequence_number": next(numbers)} | fields
            return f"event: response.{kind}\n{event(found)}"

        try:
            async for each in self._events():
                yield written(*each)
        except AnswerError as error:
            problem = {"code": "server_error", "message": str(error)}
            yield written("failed", {"response": self._object("failed") | {"error": problem}})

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
        response = self._object("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        # Even if it is cut short: the `openai` client finds a final response in no other event.
        yield "completed", {"response": response}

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
            yield self._of_item("function_call_arguments.delta", delta=piece.arguments)
            return
        is_reasoning = isinstance(piece, ReasoningText)
        if not self._items or self._items[-1]["type"] != (
            "reasoning" if is_reasoning else "message"
        ):
            if piece.isspace() and self.answer.is_parsed:  # Whitespace between marks is no text.
                return
            yield from self._open_text(is_reasoning)
        part, own = self._items[-1]["content"][0], {}
        part["text"] += piece
        if not is_reasoning:
            own["logprobs"], self._logprobs = self._logprobs, []
            part["logprobs"] += own["logprobs"]
        yield self._of_item(f"{part['type']}.delta", content_index=0, delta=piece, **own)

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
        yield self._of_item("content_part.added", content_index=0, part=part)

    def _open_item(self, kind: str, **fields: Any) -> Iterator[Event]:
        if self._items:
            yield from self._close_item()
        name = f"{kind}_{self.answer.id}_{len(self._items)}"
        self._items.append({"id": name, "type": kind, "status": "in_progress"} | fields)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _close_item(self) -> Iterator[Event]:
        item = self._items[-1]
        if item["type"] == "function_call":
            yield self._of_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        for part in item.get("content", ()):
            own = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._of_item(f"{part['type']}.done", content_index=0, **own)
            yield self._of_item("content_part.done", content_index=0, part=part)
        item["status"] = "completed"
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _of_item(self, kind: str, **fields: Any) -> Event:
        return kind, {
            "item_id": self._items[-1]["id"],
            "output_index": len(self._items) - 1,
        } | fields
