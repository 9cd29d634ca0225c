"""Reads a chat or Responses API conversation as chat messages whose media are `data:` URLs."""

from collections.abc import Collection
from typing import Any

from treespec.serving._checks import (
    Check,
    RequestError,
    json_object,
    known_fields,
    mapping,
    naming,
    objects,
    string,
)
from treespec.serving._media import MediaReader

# A message, and each of its media parts, has the `field` by which an error names it.
Message = dict[str, Any]
# For each type of content part: the kind of media, and the key that holds its source.
MEDIA_PARTS = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
    "video_url": ("video", "video_url"),
}
ITEMS = "function_call", "function_call_output", "reasoning"  # those of `input` with no role


class MessageReader:
    """Reads one request's messages. The content of each returned message is a list of parts."""

    def __init__(self, media_kinds: Collection[str], media_hosts: Collection[str]) -> None:
        self.kinds, self.media = media_kinds, MediaReader(media_hosts)

    def messages(self, value: Any, field: str) -> list[Message]:
        if not (items := objects(value, field)):
            raise RequestError(field, "must not be empty")
        return [self._message(each, f"{field}[{at}]") for at, each in enumerate(items)]

    def input(self, value: Any, field: str) -> list[Message]:
        """Reads the Responses API's `input`: a string, one message's parts, or a list of items."""
        items = [] if isinstance(value, str) else objects(value, field)
        if not items or not ("role" in items[0] or items[0].get("type") in ITEMS):
            return [{"role": "user", "content": self.content(value, field), "field": field}]
        messages: list[Message] = []
        for at, item in enumerate(items):
            item_field, kind = f"{field}[{at}]", item.get("type")
            if kind == "function_call":
                call = _call(item | {"id": item.get("call_id")}, item, item_field)
                _assistant_message(messages, item_field).setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                output = self.content(item.get("output"), f"{item_field}.output")
                call_id = string(item.get("call_id"), f"{item_field}.call_id")
                result = {"role": "tool", "tool_call_id": call_id, "content": output}
                messages.append(result | {"field": item_field})
            elif kind == "reasoning":
                parts = objects(item.get("content") or [], f"{item_field}.content")
                text = "".join(string(each.get("text"), f"{item_field}.content") for each in parts)
                _assistant_message(messages, item_field)["reasoning_content"] = text
            elif item.get("role") == "assistant" and messages and not messages[-1]["content"]:
                _assistant_message(messages, item_field).update(self._message(item, item_field))
            else:
                messages.append(self._message(item, item_field))
        return messages

    def content(self, value: Any, field: str) -> list[dict[str, Any]]:
        if isinstance(value, str):
            return [text_part(value)] if value else []
        parts = enumerate(objects(value, field))
        return [self._part(p, f"{field}[{at}]") for at, p in parts]

    def _message(self, given: dict[str, Any], field: str) -> Message:
        checks: dict[str, Check] = {"content": self.content, "tool_calls": _calls}
        checks |= dict.fromkeys(("tool_call_id", "name", "reasoning_content", "refusal"), string)
        for key in "function_call", "audio":
            if given.get(key) is not None:
                raise RequestError(f"{field}.{key}", "is not supported by this server")
        role = string(given.get("role"), f"{field}.role")
        found = {"role": "system" if role == "developer" else role, "content": [], "field": field}
        message: Message = found | known_fields(checks, given, field)
        message["content"] += self.content(message.pop("refusal", ""), field)
        return message

    def _part(self, given: dict[str, Any], field: str) -> dict[str, Any]:
        """Checks a content part, and returns it in the form that transformers' templates expect."""
        part_type = string(given.get("type"), f"{field}.type")
        if part_type in ("text", "input_text", "output_text"):
            return text_part(string(given.get("text"), f"{field}.text"))
        if part_type == "refusal":
            return text_part(string(given.get("refusal"), f"{field}.refusal"))
        if part_type not in MEDIA_PARTS:
            raise RequestError(f"{field}.type", f"must be text or one of {', '.join(MEDIA_PARTS)}")
        kind, key = MEDIA_PARTS[part_type]
        if kind not in self.kinds:
            raise RequestError(f"{field}.type", f"is {part_type}, but this model takes no {kind}")
        source, field = given.get(key), f"{field}.{key}"
        if isinstance(source, dict):
            source = source.get("data" if part_type == "input_audio" else "url")
        source = string(source, field)
        with naming(field):
            return {"type": kind, "url": self.media.read(source, kind), "field": field}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def read_arguments(text: str) -> dict[str, Any]:
    """Returns a call's arguments as the dict that chat templates expect.

    Models do write arguments that are no JSON object, and the chat must be able to go on.
    """
    try:
        return json_object(text or "{}", "arguments")
    except RequestError:
        return {"invalid_json": text}


def with_instructions(messages: list[Message], instructions: str, field: str) -> list[Message]:
    """Returns the messages with `instructions` at the start of the system message.

    A leading system message is extended if there is one, as many templates accept only one.
    """
    has_system = messages[0]["role"] == "system"
    system_parts = messages[0]["content"] if has_system else []
    first = {"role": "system", "content": [text_part(instructions), *system_parts], "field": field}
    return [first, *messages[has_system:]]


def _assistant_message(messages: list[Message], field: str) -> Message:
    """Returns the last message if it is the assistant's, and otherwise appends an empty one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "field": field})
    return messages[-1]


def _calls(value: Any, field: str) -> list[dict[str, Any]] | None:
    calls = enumerate(objects(value, field))
    return [_call(c, c.get("function", c), f"{field}[{at}]") for at, c in calls] or None


def _call(given: dict[str, Any], function: Any, field: str) -> dict[str, Any]:
    arguments = mapping(function, f"{field}.function").get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(string(arguments, f"{field}.arguments"))
    function = {"name": string(function.get("name"), f"{field}.name"), "arguments": arguments}
    return known_fields({"id": string}, given, field) | {"type": "function", "function": function}
