"""What a client may ask of the server. Nothing here knows how a request is then answered.

A request is built anew from the fields that are listed here, so nothing else reaches the model.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Response

from treespec.cli._media import MediaReader

T = TypeVar("T")
Check = Callable[[Any, str], Any]

# By route: the field with the prompt, and OpenAI's fields. Those with no check below are ignored.
ROUTES = {
    "/v1/chat/completions": ("messages", {*Chat.__annotations__, "chat_template_kwargs"}),
    "/v1/completions": ("prompt", {*Completion.__annotations__}),
    "/v1/responses": ("input", {*Response.__annotations__, "seed"}),
}
MEDIA_PARTS = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
    "video_url": ("video", "video_url"),
}
JSON_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class RequestError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


@dataclass(frozen=True)
class Served:
    """What the checks need to know of the server."""

    model: str
    context: int
    vocabulary: int
    template_variables: Collection[str] = ()
    template_parameters: Collection[str] = ()  # of the code that runs the template
    media_hosts: Collection[str] = ()


def checked(route: str, text: bytes, served: Served) -> dict[str, Any]:
    """The request, with all its media as `data:` URLs. It may wait for an allowed host."""
    prompt, known = ROUTES[route]
    request, body = _Request(served), _json_object(text, "the request")
    content = body.pop(prompt, None)
    for key in body.keys() - known - {"generation_config"}:
        raise RequestError(key, "is not a field that a request may set")
    checks = FIELDS | {
        "model": request.model,
        "logit_bias": request.logit_bias,
        "chat_template_kwargs": request.template_variables,
    }
    found = _apply(checks, body)
    read: dict[str, Check] = {"messages": request.messages, "input": request.input}
    found[prompt] = read.get(prompt, _string)(content, prompt)

    # A tokenizer takes far more memory than its text, so it sees none that cannot fit.
    most = 2**20 + 16 * served.context
    try:
        size = len(json.dumps(found, ensure_ascii=False).encode()) - request.media.url_bytes
    except (UnicodeError, RecursionError):
        raise RequestError(prompt, "must be valid Unicode, and not nested so deeply") from None
    if size > most:
        raise RequestError(prompt, f"must have at most {most} bytes of text, got {size}")
    return found


def _apply(checks: dict[str, Check], given: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The fields that have a check. Null means the default."""
    wanted = [key for key in given if key in checks and given[key] is not None]
    found = {key: checks[key](given[key], prefix + key) for key in wanted}
    return {key: value for key, value in found.items() if value is not None}


def _typed(value: Any, kind: type[T], field: str) -> T:
    if not isinstance(value, kind):
        raise RequestError(field, f"must be {JSON_NAMES[kind]}")
    return value


def _string(value: Any, field: str) -> str:
    return _typed(value, str, field)


def _flag(value: Any, field: str) -> bool:
    return _typed(value, bool, field)


def _objects(value: Any, field: str) -> list[dict[str, Any]]:
    items = _typed(value, list, field)
    return [_typed(each, dict, f"{field}[{at}]") for at, each in enumerate(items)]


def _json_object(text: str | bytes, field: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        raise RequestError(field, "must be JSON") from None
    return _typed(found, dict, field)


def _number(low: float, high: float) -> Check:
    def check(value: Any, field: str) -> float:
        if type(value) not in (int, float) or not low <= value <= high:
            raise RequestError(field, f"must be a number from {low} to {high}")
        return float(value)

    return check


def _integer(low: int, high: int = 2**63 - 1) -> Check:
    def check(value: Any, field: str) -> int:
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            raise RequestError(field, f"must be an integer from {low} to {high}")
        return int(value)

    return check


def _temperature(value: Any, field: str) -> float:
    """Dividing by a tiny one would overflow the logits, so it means greedy."""
    temperature: float = _number(0, 100)(value, field)
    return temperature if temperature >= 1e-5 else 0.0


def _stops(value: Any, field: str) -> list[str] | None:
    given = [value] if isinstance(value, str) else _typed(value, list, field)
    stops = [each for each in given if _string(each, field)]
    encoded = [each.encode(errors="replace") for each in stops]
    if len(encoded) > 16 or any(len(each) > 128 for each in encoded):
        raise RequestError(field, "must be at most 16 strings, each of at most 128 bytes")
    # They are matched by a table with, for every token, a column for each place where it may fit.
    if any(len(encoded) * max(Counter(each).values()) > 128 for each in encoded):
        raise RequestError(field, f"may have one byte at most {128 // len(stops)} times a string")
    return stops or None


SETTINGS: dict[str, Check] = {
    "do_sample": _flag,
    "temperature": _temperature,
    "top_k": _integer(0, 2**31 - 1),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(0.01, 100),
    "max_new_tokens": _integer(1),
    "min_new_tokens": _integer(0, 2**31 - 1),
    "stop_strings": _stops,
}


def _generation_config(value: Any, field: str) -> str:
    given = _json_object(_string(value, field), field)
    for key in given.keys() - SETTINGS.keys():
        raise RequestError(f"{field}.{key}", f"may not be set; these may: {', '.join(SETTINGS)}")
    settings = _apply(SETTINGS, given, f"{field}.")
    if settings.get("temperature") == 0:
        settings["do_sample"] = False
    return json.dumps(settings)


def _stream_options(value: Any, field: str) -> dict[str, Any]:
    return _apply({"include_usage": _flag}, _typed(value, dict, field), f"{field}.")


FIELDS: dict[str, Check] = {
    "generation_config": _generation_config,
    "temperature": _temperature,
    "top_p": _number(0, 1),
    "seed": _integer(-(2**63), 2**64 - 1),
    "frequency_penalty": _number(-0.99, 2),  # One more than it is the repetition penalty.
    "max_tokens": _integer(1),
    "max_completion_tokens": _integer(1),
    "max_output_tokens": _integer(1),
    "stop": _stops,
    "stream": _flag,
    "stream_options": _stream_options,
    "tools": _objects,
    "parallel_tool_calls": _flag,
    "instructions": _string,
    "suffix": _string,
}


class _Request:
    """The checks that depend on the server, or on the media read so far."""

    def __init__(self, served: Served) -> None:
        self.served, self.media = served, MediaReader(served.media_hosts)

    def model(self, value: Any, field: str) -> str:
        if value != self.served.model:
            raise RequestError(field, f"must be {self.served.model!r}, the one that is served")
        return self.served.model

    def logit_bias(self, value: Any, field: str) -> dict[str, float] | None:
        given, size = _typed(value, dict, field), self.served.vocabulary
        for key in given:
            if not (key.isdecimal() and len(key) < 20 and int(key) < size):
                raise RequestError(field, f"must have tokens below {size} as keys, got {key!r}")
        return _apply(dict.fromkeys(given, _number(-100, 100)), given, f"{field}.") or None

    def template_variables(self, value: Any, field: str) -> dict[str, Any]:
        """Names that the template does not use are left out, as a processor would act on them."""
        given = _typed(value, dict, field)
        for key in given.keys() & self.served.template_parameters:
            raise RequestError(f"{field}.{key}", "may not be set; only a template's variables may")
        return {key: given[key] for key in given if key in self.served.template_variables}

    def messages(self, value: Any, field: str) -> list[dict[str, Any]]:
        if not (items := _objects(value, field)):
            raise RequestError(field, "must not be empty")
        return [self.message(each, f"{field}[{at}]") for at, each in enumerate(items)]

    def message(self, given: dict[str, Any], field: str) -> dict[str, Any]:
        checks: dict[str, Check] = {
            "content": self.content,
            "tool_calls": _objects,
            "tool_call_id": _string,
        }
        role = _string(given.get("role"), f"{field}.role")
        return {"role": role, **_apply(checks, given, f"{field}.")}

    def input(self, value: Any, field: str) -> str | list[dict[str, Any]]:
        """A text, the parts of one message, or the items of a conversation."""
        if isinstance(value, str) or not (items := _objects(value, field)):
            return _string(value, field)
        if "role" not in items[0]:
            return self.content(items, field)
        return [self.item(each, f"{field}[{at}]") for at, each in enumerate(items)]

    def item(self, given: dict[str, Any], field: str) -> dict[str, Any]:
        kind = given.get("type")
        checks: dict[str, Check]
        if kind == "reasoning":
            parts = _objects(given.get("content") or [], f"{field}.content")
            texts = [{"text": _string(each.get("text"), f"{field}.content")} for each in parts]
            return {"type": kind, "content": texts}
        if kind == "function_call":
            checks = {"call_id": _string, "name": _string, "arguments": _string}
        elif kind == "function_call_output":
            checks = {"call_id": _string, "output": self.content}
        else:
            return self.message(given, field)
        return {"type": kind} | {
            key: check(given.get(key), f"{field}.{key}") for key, check in checks.items()
        }

    def content(self, value: Any, field: str) -> str | list[dict[str, Any]]:
        if isinstance(value, str):
            return value
        parts = enumerate(_objects(value, field))
        return [self.part(p, f"{field}[{at}]") for at, p in parts if p.get("type") != "refusal"]

    def part(self, given: dict[str, Any], field: str) -> dict[str, Any]:
        """Each kind of part comes out in one spelling."""
        spelling = _string(given.get("type"), f"{field}.type")
        if spelling in ("text", "input_text", "output_text"):
            return {"type": "text", "text": _string(given.get("text"), f"{field}.text")}
        if spelling not in MEDIA_PARTS:
            raise RequestError(f"{field}.type", f"must be text or one of {', '.join(MEDIA_PARTS)}")
        kind, key = MEDIA_PARTS[spelling]
        source, field = given.get(key), f"{field}.{key}"
        if isinstance(source, dict):
            source = source.get("data" if spelling == "input_audio" else "url")
        source = _string(source, field)
        try:
            return {"type": f"{kind}_url", f"{kind}_url": {"url": self.media.read(source, kind)}}
        except ValueError as error:
            raise RequestError(field, str(error)) from None
