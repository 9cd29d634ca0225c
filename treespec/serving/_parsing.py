"""Parsers that turn an answer's tokens into pieces of text, reasoning and tool calls.

A stream and a whole answer are made of the same pieces, so nothing later may trim them.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from transformers.cli.serving.utils import ReasoningText, ToolCall
from transformers.utils.chat_parsing import ResponseParser, parse_response

from treespec.serving._formats import Format, Function
from treespec.serving._schemas import Tool, with_plain_types

Piece = str | ToolCall  # Reasoning is a `ReasoningText`, which is a kind of `str`.
PROMPT_TAIL = 64  # tokens, enough for all that a chat template writes of the answer's turn
LONG_CALL = 256  # in tokens
# Blank lines after a marker only set the text off, as does one space. Indentation is the text's.
AFTER_MARKER = re.compile(r"\A(?:\s*\n| (?=\S))")


class AnswerError(RuntimeError):
    """The request was valid, but the server could not produce its answer."""


class Parser(Protocol):
    def feed(self, token: int) -> list[Piece]: ...
    def end(self) -> list[Piece]: ...


class TextParser:
    """Decodes tokens incrementally, and treats the whole answer as text.

    A token's text can depend on the token before it, so the previous piece's tokens are decoded
    again with the new ones. A token that ends inside a character is held until that is complete.
    """

    def __init__(self, tokenizer: Any, continued: Sequence[int] = ()) -> None:
        """`continued` is the text that the answer goes on from, if it does not start its own."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        self._decode = partial(tokenizer.decode, **options)
        tails = ([*continued[-count:]] for count in range(1, 9))
        whole = (each for each in tails if (text := self._decode(each)) and "\ufffd" not in text)
        self._previous: list[int] = next(whole, [])
        self._held: list[int] = []

    def feed(self, token: int) -> list[Piece]:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith("\ufffd"):
            return []
        self._previous, self._held = self._held, []
        return [text]

    def end(self) -> list[Piece]:
        return [self._held_text()]

    def _held_text(self) -> str:
        return str(self._decode(self._previous + self._held)[len(self._decode(self._previous)) :])


class TemplateParser:
    """Finds reasoning and calls with transformers' parser, and drops the whitespace around them."""

    def __init__(
        self,
        template: dict[str, Any],
        form: Format,
        tokenizer: Any,
        prompt: list[int],
        tools: list[Tool],
    ) -> None:
        self._parser = ResponseParser(template, prompt[-PROMPT_TAIL:], tokenizer=tokenizer)
        self._format, self._tools = form, tools
        self._unfed: list[int] = []
        self._silent = 0  # tokens since the last piece
        self._has_reasoning = self._has_text = self._follows_marker = False
        # Whitespace at the end so far, which is held until more of the same kind follows.
        self._reasoning_gap = self._text_gap = ""

    def feed(self, token: int) -> list[Piece]:
        """The parser searches all of an open call each time, so a long one is fed in batches."""
        self._unfed.append(token)
        self._silent += 1
        return self._flush() if len(self._unfed) > (self._silent - LONG_CALL) / 16 else []

    def _flush(self) -> list[Piece]:
        tokens, self._unfed = self._unfed, []
        if pieces := self._pieces(self._parser.feed(tokens)) if tokens else []:
            self._silent = 0
        return pieces

    def end(self) -> list[Piece]:
        pieces = self._flush() + self._pieces(self._parser.finalize()[1])
        return pieces if self._follows_marker else [*pieces, self._text_gap]

    def _pieces(self, events: list[dict[str, Any]]) -> list[Piece]:
        pieces: list[Piece] = []
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "reasoning_content":
                    pieces.append(self._reasoning(event["text"]))
                case "region_chunk", _:
                    pieces.append(self._text(event["text"]))
                case "region_close", "reasoning_content":
                    self._follows_marker, self._reasoning_gap = True, "\n"
                case "region_close", "tool_calls":
                    calls = self._calls(event["value"])
                    pieces += calls or [self._text(event["value"])]
                    self._follows_marker = bool(calls)
        return [each for each in pieces if each]

    def _reasoning(self, new: str) -> ReasoningText:
        text = self._reasoning_gap + new
        text = text if self._has_reasoning else text.lstrip()
        kept = text.rstrip()
        self._reasoning_gap = text[len(kept) :]
        self._has_reasoning |= bool(kept)
        return ReasoningText(kept)

    def _text(self, new: str) -> str:
        text = self._text_gap + new
        if self._follows_marker and not self._has_text and text.strip():
            text = AFTER_MARKER.sub("", text)
        # Whitespace is held only if it may prove to be beside a marker.
        is_held = self._tools or (self._follows_marker and not text.strip())
        kept = text.rstrip() if is_held else text
        self._text_gap = text[len(kept) :]
        if kept:
            self._has_text, self._follows_marker = True, False
        return kept

    def _calls(self, text: str) -> list[ToolCall]:
        """Returns the calls that the text spells, or none if it cannot be read."""
        tools: list[Any] = [
            with_plain_types(t) for t in self._tools if t["function"]["name"] in text
        ]
        form, offered = self._format, {each["name"] for each in tools}
        is_bare = form.has_bare_calls and not text.startswith(form.call_starts)
        for reader in form.readers:
            template = {"start_anchor_pattern": r"\Z", "fields": {"calls": reader}}
            read = partial(parse_response, form.respell(text), template, prefix="")
            with suppress(ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
                found = read(tools=tools)["calls"]
                if reader.get("content") == "xml-inline":
                    _keep_codes(found["function"], read()["calls"]["function"], tools)
                calls = _calls_in(found)
                # With no marker, JSON that names no tool is only an example in the text.
                return [] if is_bare and calls[0].name not in offered else calls
        return []


def _keep_codes(typed: Function, untyped: Function, tools: list[Tool]) -> None:
    """Undoes the reading of a code such as 007 as a number, where it may be a string."""
    for tool in (each for each in tools if each["name"] == typed["name"]):
        for name, schema in tool["parameters"]["properties"].items():
            is_number = type(typed["arguments"].get(name)) in (int, float)
            if is_number and "string" in schema["type"]:
                try:
                    json.loads(untyped["arguments"][name])
                except ValueError:
                    typed["arguments"][name] = untyped["arguments"][name]


def _calls_in(value: Any) -> list[ToolCall]:
    if isinstance(value, list):
        return [call for each in value for call in _calls_in(each)]
    if "function" in value and isinstance(value["function"], dict):
        value = value["function"]
    if not isinstance(value["name"], str) or not value["name"].isprintable():
        raise TypeError("a function's name must be text")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and value.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("the arguments are under an unknown key")
    if isinstance(arguments, str):
        return [ToolCall(value["name"], arguments.encode().decode())]  # A surrogate raises.
    text = json.dumps({} if arguments is None else arguments, allow_nan=False)
    return [ToolCall(value["name"], text)]


class RequiredCall:
    """Reads the text of another parser as the JSON of one call, which a grammar has enforced."""

    def __init__(self, parser: Parser) -> None:
        self._parser, self._json = parser, ""

    def feed(self, token: int) -> list[Piece]:
        return self._reasoning_in(self._parser.feed(token))

    def end(self) -> list[Piece]:
        pieces = self._reasoning_in(self._parser.end())
        try:
            name = json.loads(self._json)["name"]
        except (ValueError, RecursionError):  # The answer was cut off.
            return [*pieces, self._json]
        return [*pieces, ToolCall(name, self._json.partition(', "arguments": ')[2][:-1])]

    def _reasoning_in(self, pieces: list[Piece]) -> list[Piece]:
        self._json += "".join(each for each in pieces if type(each) is str)
        return [each for each in pieces if isinstance(each, ReasoningText)]


def chat_parser(form: Format, tokenizer: Any, prompt: list[int], tools: list[Tool]) -> Parser:
    """Without tools, what looks like a call stays text."""
    if (template := form.template(has_tools=bool(tools))) is None:
        return TextParser(tokenizer)
    return TemplateParser(template, form, tokenizer, prompt, tools)
