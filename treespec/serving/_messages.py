"""A request's conversation, from either API, as chat messages whose media are `data:` URLs."""

from collections.abc import Collection
from typing import Any

from treespec.serving._checks import (
    Check,
    RequestError,
    json_object,
    known_fields,
    mapping,
    objects,
    string,
)
from treespec.serving._media import MediaReader

Message = dict[str, Any]
MEDIA_PARTS = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
    "video_url": ("video", "video_url"),
}


class MessageReader:
    """Reads one request. Every message that it gives has a list of parts as its content."""

    def __init__(self, media_kinds: Collection[str], media_hosts: Collection[str]) -> None:
        self.kinds, self.media = media_kinds, MediaReader(media_hosts)

    def messages(self, value: Any, field: str) -> list[Message]:
        if not (items := objects(value, field)):
            raise RequestError(field, "must not be empty")
        return [self._message(each, f"{field}[{at}]") for at, each in enumerate(items)]

    def input(self, value: Any, field: str) -> list[Message]:
        """The Responses API's: a text, the parts of one message, or a conversation's items."""
        if isinstance(value, str) or not (items := objects(value, field)) or "role" not in items[0]:
            return [{"role": "user", "content": self.content(value, field)}]
        messages: list[Message] = []
        for at, item in enumerate(items):
            own, kind = f"{field}[{at}]", item.get("type")
            if kind == "function_call":
                call = _call(item | {"id": item.get("call_id")}, item, own)
                _answer_in(messages).setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                output = self.content(item.get("output"), f"{own}.output")
                call_id = string(item.get("call_id"), f"{own}.call_id")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            elif kind == "reasoning":
                parts = objects(item.get("content") or [], f"{own}.content")
                text = "".join(string(each.get("text"), f"{own}.content") for each in parts)
                _answer_in(messages)["reasoning_content"] = text
            elif item.get("role") == "assistant" and messages and not messages[-1]["content"]:
                _answer_in(messages).update(self._message(item, own))
            else:
                messages.append(self._message(item, own))
        return messages

    def content(self, value: Any, field: str) -> list[dict[str, Any]]:
        if isinstance(value, str):
            return [{"type": "text", "text": value}] if value else []
        parts = enumerate(objects(value, field))
        return [self._part(p, f"{field}[{at}]") for at, p in parts if p.get("type") != "refusal"]

    def _message(self, given: dict[str, Any], field: str) -> Message:
        checks: dict[str, Check] = {"content": self.content, "tool_calls": _calls}
        checks |= dict.fromkeys(("tool_call_id", "name", "reasoning_content"), string)
        for key in "function_call", "audio":
            if given.get(key) is not None:
                raise RequestError(f"{field}.{key}", "is not supported by this server")
        role = string(given.get("role"), f"{field}.role")
        return {"role": role, "content": [], **known_fields(checks, given, field)}

    def _part(self, given: dict[str, Any], field: str) -> dict[str, Any]:
        """Each kind of part comes out in the spelling of transformers' templates."""
        spelling = string(given.get("type"), f"{field}.type")
        if spelling in ("text", "input_text", "output_text"):
            return {"type": "text", "text": string(given.get("text"), f"{field}.text")}
        if spelling not in MEDIA_PARTS:
            raise RequestError(f"{field}.type", f"must be text or one of {', '.join(MEDIA_PARTS)}")
        kind, key = MEDIA_PARTS[spelling]
        if kind not in self.kinds:
            raise RequestError(f"{field}.type", f"is {spelling}, but this model takes no {kind}")
        source, field = given.get(key), f"{field}.{key}"
        if isinstance(source, dict):
            source = source.get("data" if spelling == "input_audio" else "url")
        source = string(source, field)
        try:
            return {"type": kind, "url": self.media.read(source, kind)}
        except ValueError as error:
            raise RequestError(field, str(error)) from None


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """They join a system message, as many templates take only one."""
    has_own = messages[0]["role"] == "system"
    own = messages[0]["content"] if has_own else []
    first = {"role": "system", "content": [{"type": "text", "text": instructions}, *own]}
    return [first, *messages[has_own:]]


def _answer_in(messages: list[Message]) -> Message:
    """The assistant's message that the next item belongs to."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _calls(value: Any, field: str) -> list[dict[str, Any]] | None:
    calls = enumerate(objects(value, field))
    return [_call(c, c.get("function", c), f"{field}[{at}]") for at, c in calls] or None


def _call(given: dict[str, Any], function: Any, field: str) -> dict[str, Any]:
    """Templates take the arguments as an object."""
    arguments = mapping(function, f"{field}.function").get("arguments")
    if not isinstance(arguments, dict):
        own = f"{field}.arguments"
        arguments = json_object(string(arguments, own) or "{}", own)
    function = {"name": string(function.get("name"), f"{field}.name"), "arguments": arguments}
    return known_fields({"id": string}, given, field) | {"type": "function", "function": function}
