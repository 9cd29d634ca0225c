"""Checks a request's fields. Each is either honoured, or refused with an error that names it.

A `Query` is built only from the fields that are listed here, so nothing else reaches the model.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from treespec.serving._checks import (
    Check,
    RequestError,
    fields,
    flag,
    integer,
    json_object,
    mapping,
    number,
    objects,
    one_of,
    string,
    typed,
    unused,
)
from treespec.serving._messages import Message, MessageReader, with_instructions
from treespec.serving._schemas import Schema, Tool, arguments_schema, checked_schema

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MAX_CHOICES, MAX_LOGPROBS, MAX_BIASES, MAX_TOOLS = 16, 20, 1024, 128
WITH_LOGPROBS = "message.output_text.logprobs"
MAX_ANSWERS = 256  # for all the prompts of one request together
# Without this, a model that wants to answer in prose would find a call likelier than JSON.
SCHEMA_BESIDE_TOOLS = "Once you need no more tools, answer with JSON that fits this schema: {}\n\n"


@dataclass(frozen=True)
class Served:
    """The facts about the server and its model that requests are checked against."""

    name: str
    context: int
    vocabulary: int
    template_variables: Collection[str]
    template_parameters: Collection[str]  # keywords of the code that renders the template
    media_kinds: Collection[str]
    media_hosts: Collection[str]

    @property
    def most_text(self) -> int:
        """The limit on a request's text, in bytes.

        Tokenizing takes far more memory than the text itself, so longer text is refused before
        that.
        """
        return 2**20 + 16 * self.context


@dataclass(frozen=True, kw_only=True)
class Query:
    """A checked request, from any of the routes."""

    given: dict[str, Any]  # the checked fields, under the names that the client used
    prompt_field: str
    messages: list[Message]  # of a chat
    texts: list[str | list[int]]  # the prompts of a text completion
    size: int  # the bytes of text and media
    template_variables: dict[str, Any]
    tools: list[Tool]
    required_tools: list[Tool]  # If there are any, the answer is a call of one of them.
    schema: Schema | None  # what the answer's text must fit
    settings: dict[str, Any]  # keywords of `generate`
    stops: list[str]
    choices: int  # for each prompt
    logprobs: int | None  # how many top alternatives to list for each token; None for no logprobs

    @property
    def grammar_field(self) -> str | None:
        """The field that puts the answer under a grammar, if one does."""
        if self.required_tools:
            return "tool_choice"
        return self.schema.field if self.schema else None

    @property
    def strict_tools(self) -> dict[str, Schema]:
        """The schemas that calls are checked against once they are written, by the tool's name."""
        schemas = {each["function"]["name"]: arguments_schema(each) for each in self.tools}
        return {k: v for k, v in schemas.items() if v.is_strict and not self.required_tools}

    @property
    def scores_prompts(self) -> bool:
        return bool(self.given.get("echo")) and self.logprobs is not None


def read_query(route: str, text: bytes, served: Served) -> Query:
    """Parses and checks a request's body. It may block to fetch media from allowed hosts."""
    reader, body = (
        MessageReader(served.media_kinds, served.media_hosts),
        json_object(text, "the request"),
    )
    name, checks = ROUTES[route]
    checks = checks | {"model": one_of(served.name)}
    if route != RESPONSES:
        checks["logit_bias"] = partial(_logit_bias, served.vocabulary)
    content = body.pop(name, None)
    given = fields(checks, body)
    read: dict[str, Check] = {"messages": reader.messages, "input": reader.input}
    prompt = read.get(name, partial(_texts, served.vocabulary))(content, name)
    size = _checked_size({**given, name: prompt}, served.most_text, reader.media.url_bytes)
    messages, texts = (list[Message](), prompt) if route == COMPLETIONS else (prompt, list[Any]())
    if len(texts) * given.get("n", 1) > MAX_ANSWERS:
        raise RequestError(name, f"may ask for at most {MAX_ANSWERS} answers, counting n for each")
    tools, required = _tools_in_use(given, served)
    schema = given.get("text" if route == RESPONSES else "response_format")
    if schema and tools and not required:
        shown = SCHEMA_BESIDE_TOOLS.format(json.dumps(schema.value, ensure_ascii=False))
        messages = with_instructions(messages, shown, schema.field)
    if given.get("instructions"):
        messages = with_instructions(messages, given["instructions"], "instructions")
    settings = _settings(given)
    prolonging = {"generation_config.min_new_tokens": settings.get("min_new_tokens")}
    for field, value in (prolonging | {"ignore_eos": given.get("ignore_eos")}).items():
        if value and (schema or required):
            raise RequestError(field, "cannot be used with a schema or a required tool")
    return Query(
        given=given,
        prompt_field=name,
        messages=messages,
        texts=texts,
        size=size + reader.media.url_bytes,
        template_variables=_template_variables(given, served),
        tools=tools,
        required_tools=required,
        schema=schema,
        stops=given.get("stop", settings.pop("stop_strings", [])),
        settings=settings,
        choices=_choices(given),
        logprobs=_logprobs(given, route),
    )


def _texts(vocabulary: int, value: Any, field: str) -> list[str | list[int]]:
    """Checks a text completion's prompt: a string, a list of tokens, or a list of either."""
    is_several = isinstance(value, list) and value and isinstance(value[0], str | list)
    texts = value if is_several else [value]
    for text in texts:
        is_tokens = isinstance(text, list) and all(
            type(each) is int and 0 <= each < vocabulary for each in text
        )
        if not (is_tokens or isinstance(text, str)):
            problem = f"must be a string, a list of tokens below {vocabulary}, or a list of those"
            raise RequestError(field, problem)
    return list(texts)


def _checked_size(found: dict[str, Any], most: int, media_bytes: int) -> int:
    size = -media_bytes
    for name, value in found.items():
        try:
            size += len(json.dumps(value, ensure_ascii=False).encode())
        except (UnicodeError, RecursionError):
            raise RequestError(name, "must be valid Unicode, and not nested so deeply") from None
        if size > most:
            raise RequestError(name, f"exceeds the limit of {most} bytes of text per request")
    return size


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = dict(given.get("generation_config", {}))
    for name, keyword in KEYWORDS.items():
        if name in given:
            settings[keyword] = given[name]
    if settings.get("temperature") == 0:
        settings |= {"do_sample": False}
        del settings["temperature"]
    elif "temperature" in settings:
        settings.setdefault("do_sample", True)
    return settings


def _choices(given: dict[str, Any]) -> int:
    choices: int = given.get("n", 1)
    if given.get("best_of", choices) != choices:
        raise RequestError("best_of", "must equal n on this server")
    return choices


def _logprobs(given: dict[str, Any], route: str) -> int | None:
    if route == COMPLETIONS:
        return given.get("logprobs")
    top: int = given.get("top_logprobs", 0)
    if route == CHAT and top and not given.get("logprobs"):
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return (
        top if top or given.get("logprobs") or WITH_LOGPROBS in given.get("include", ()) else None
    )


def _tools_in_use(given: dict[str, Any], served: Served) -> tuple[list[Tool], list[Tool]]:
    """Returns the tools that the model is shown, and the tools of which it must call one."""
    tools, choice = given.get("tools", []), given.get("tool_choice", "auto")
    if choice == "none":
        return [], []
    if tools and "tools" not in served.template_variables:
        raise RequestError("tools", "cannot be shown to this model: its chat template has no tools")
    if choice == "auto":
        return tools, []
    required = [t for t in tools if choice == "required" or t["function"]["name"] == choice["name"]]
    if not required:
        raise RequestError("tool_choice", "asks for a call of a function that is not in tools")
    return tools, required


def _template_variables(given: dict[str, Any], served: Served) -> dict[str, Any]:
    """Returns the chat template's variables, from `chat_template_kwargs` and the reasoning effort.

    Names that the template does not use are dropped, as a processor would take them as its options.
    """
    requested, used = given.get("chat_template_kwargs", {}), served.template_variables
    for key in requested.keys() & served.template_parameters:
        raise RequestError(
            f"chat_template_kwargs.{key}", "is reserved, and not a template variable"
        )
    found = {key: requested[key] for key in requested if key in used}
    efforts = {"reasoning_effort": given.get("reasoning_effort")}
    efforts["reasoning.effort"] = given.get("reasoning", {}).get("effort")
    for field, effort in efforts.items():
        if effort is not None and "reasoning_effort" in used:
            found["reasoning_effort"] = effort
        elif effort == "none" and "enable_thinking" in used:
            found["enable_thinking"] = False
        elif effort is not None:
            raise RequestError(
                field, f"cannot be {effort!r}, as the chat template has no such setting"
            )
    return found


def _temperature(value: Any, field: str) -> float:
    """Checks a temperature. A tiny value would overflow the logits, so it becomes 0 (greedy)."""
    temperature: float = number(0, 100)(value, field)
    return temperature if temperature >= 1e-5 else 0.0


def _top_k(value: Any, field: str) -> int:
    """Other servers take -1 for no limit."""
    return max(0, int(integer(-1, 2**31 - 1)(value, field)))


def _stops(value: Any, field: str) -> list[str] | None:
    given = [value] if isinstance(value, str) else typed(value, list, field)
    stops = [each for each in given if string(each, field)]
    if len(stops) > 16 or any(len(each) > 128 for each in stops):
        raise RequestError(field, "must be at most 16 strings, each of at most 128 characters")
    return stops or None


def _logit_bias(vocabulary: int, value: Any, field: str) -> dict[str, float] | None:
    if len(given := mapping(value, field)) > MAX_BIASES:
        raise RequestError(field, f"may have at most {MAX_BIASES} tokens")
    for key in given:
        if not (key.isdecimal() and len(key) < 20 and int(key) < vocabulary):
            raise RequestError(field, f"must have tokens below {vocabulary} as keys, got {key!r}")
    return fields(dict.fromkeys(given, number(-100, 100)), given, field) or None


def _generation_config(value: Any, field: str) -> dict[str, Any]:
    given = json_object(string(value, field), field)
    for key in given.keys() - SETTINGS.keys():
        raise RequestError(
            f"{field}.{key}", f"may not be set; the allowed settings are: {', '.join(SETTINGS)}"
        )
    return fields(SETTINGS, given, field)


def _unnested(given: dict[str, Any], key: str, field: str) -> tuple[dict[str, Any], str]:
    """Returns an object's details, and the name of the field that holds them.

    The chat API nests the details under `key`. The Responses API puts them next to `type`.
    """
    if key in given:
        return mapping(given[key], f"{field}.{key}"), f"{field}.{key}"
    return {name: value for name, value in given.items() if name != "type"}, field


def _tools(value: Any, field: str, *, never_used: Collection[str] = ()) -> list[Tool]:
    if len(given := objects(value, field)) > MAX_TOOLS:
        raise RequestError(field, f"may have at most {MAX_TOOLS} functions")
    tools = []
    for at, tool in enumerate(given):
        if tool.get("type") in [*never_used]:
            continue
        one_of("function")(tool.get("type", "function"), f"{field}[{at}].type")
        function, details_field = _unnested(tool, "function", f"{field}[{at}]")
        string(function.get("name"), f"{details_field}.name")
        checked_schema(function.get("parameters") or {}, f"{details_field}.parameters")
        tools.append({"type": "function", "function": function})
    return tools


def _tool_choice(value: Any, field: str) -> Any:
    if not isinstance(value, dict):
        return one_of("auto", "none", "required")(value, field)
    one_of("function")(value.get("type"), f"{field}.type")
    function, details_field = _unnested(value, "function", field)
    return {"type": "function", "name": string(function.get("name"), f"{details_field}.name")}


def _schema(value: Any, field: str) -> Schema | None:
    name = field.partition(".")[0]
    kind = mapping(value, field).get("type")
    if one_of("text", "json_object", "json_schema")(kind, f"{field}.type") != "json_schema":
        return Schema({"type": "object"}, True, name) if kind == "json_object" else None
    details, details_field = _unnested(value, "json_schema", field)
    schema = checked_schema(details.get("schema"), f"{details_field}.schema")
    return Schema(schema, details.get("strict") is not False, name)


def _text(value: Any, field: str) -> Any:
    return fields({"format": _schema, "verbosity": one_of("medium")}, value, field).get("format")


def _prediction(value: Any, field: str) -> str:
    given = fields(
        {"type": one_of("content"), "content": MessageReader((), ()).content}, value, field
    )
    if "content" not in given:
        raise RequestError(f"{field}.content", "is required")
    return "".join(part["text"] for part in given["content"])


def _include(value: Any, field: str) -> list[str]:
    """Checks `include`. This server never encrypts reasoning, so asking for that has no effect."""
    check = one_of(WITH_LOGPROBS, "reasoning.encrypted_content")
    return [check(each, field) for each in typed(value, list, field)]


SETTINGS: dict[str, Check] = {
    "do_sample": flag,
    "temperature": _temperature,
    "top_k": integer(0, 2**31 - 1),
    "top_p": number(0, 1),
    "min_p": number(0, 1),
    "repetition_penalty": number(0.01, 100),
    "max_new_tokens": integer(1),
    "min_new_tokens": integer(0, 2**31 - 1),
    "stop_strings": _stops,
}
# Maps request fields to keywords of `generate`. If a request has several fields for one keyword,
# the last in this order wins.
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
KEYWORDS = {name: name for name in _SAMPLING} | dict.fromkeys(
    ("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"
)
_ALL_ROUTES: dict[str, Check] = {
    "generation_config": _generation_config,
    **{name: SETTINGS[name] for name in _SAMPLING},
    "top_k": _top_k,
    "ignore_eos": flag,
    "seed": integer(-(2**63), 2**64 - 1),
    "stream": flag,
    "stream_options": partial(
        fields,
        {"include_usage": flag, "include_obfuscation": unused, "continuous_usage_stats": unused},
    ),
    **dict.fromkeys(("user", "metadata", "client_metadata", "request_id"), unused),
}
_CHAT_AND_COMPLETIONS: dict[str, Check] = _ALL_ROUTES | {
    "max_tokens": integer(1),
    "frequency_penalty": number(-2, 2),
    "presence_penalty": number(-2, 2),
    "stop": _stops,
    "n": integer(1, MAX_CHOICES),
}
_CHAT_AND_RESPONSES: dict[str, Check] = _ALL_ROUTES | {
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": flag,
    "top_logprobs": integer(0, MAX_LOGPROBS),
    "chat_template_kwargs": mapping,
    **dict.fromkeys(("safety_identifier", "service_tier", "store"), unused),
    **{f"prompt_cache_{name}": unused for name in ("key", "options", "retention")},
}
_CHAT: dict[str, Check] = {
    "max_completion_tokens": integer(1),
    "logprobs": flag,
    "response_format": _schema,
    "prediction": _prediction,
    "reasoning_effort": string,
    "modalities": one_of(["text"]),
    "verbosity": one_of("medium"),
}
_COMPLETIONS: dict[str, Check] = {
    "logprobs": integer(0, MAX_LOGPROBS),
    "echo": flag,
    "max_tokens": integer(0),
    "best_of": integer(1),
    "suffix": one_of(""),
}
_RESPONSES: dict[str, Check] = {
    "max_output_tokens": integer(1),
    # Codex offers OpenAI's own search in every request. A model need not use a tool that it is
    # offered, and a `tool_choice` that demands this one is refused.
    "tools": partial(_tools, never_used=("web_search", "web_search_preview")),
    "instructions": string,
    "text": _text,
    "include": _include,
    "reasoning": partial(fields, {"effort": string, "summary": one_of("auto")}),
    "background": one_of(False),
    "truncation": one_of("disabled"),
    "max_tool_calls": unused,  # It limits only built-in tools, and this server has none.
}
# For each route: the field that holds the prompt, and the checks of the other fields.
ROUTES = {
    CHAT: ("messages", _CHAT_AND_COMPLETIONS | _CHAT_AND_RESPONSES | _CHAT),
    COMPLETIONS: ("prompt", _CHAT_AND_COMPLETIONS | _COMPLETIONS),
    RESPONSES: ("input", _CHAT_AND_RESPONSES | _RESPONSES),
}
