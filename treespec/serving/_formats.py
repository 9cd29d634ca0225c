"""How models mark their reasoning and tool calls, as transformers' response templates.

A call is read in two steps. One pattern finds its whole text in the stream, and a template then
reads that text. So a call that cannot be read is still there to be returned as text.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.response_templates import load_response_template

Field = dict[str, Any]  # a field of a response template
Function = dict[str, Any]  # a call's `name` and `arguments`
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


class Tags(NamedTuple):
    open: str
    close: str


THINK, TOOL_CALL = Tags("<think>", "</think>"), Tags("<tool_call>", "</tool_call>")


@dataclass(frozen=True, kw_only=True)
class Format:
    # Matches a call. Once the call has begun it must match to the call's end, or else to the end of
    # the text, so that a stream never commits to a shorter match.
    call: str = ""
    readers: tuple[Field, ...] = ()  # Each reads one spelling of a call.
    respell: Callable[[str], str] = str  # prepares a call for the readers
    call_starts: tuple[str, ...] = ()  # for a grammar that allows a call
    has_bare_calls: bool = False  # whether a call may be a JSON object with no marker
    # Writes earlier calls, for a chat template that would drop them or the text beside them.
    write: Callable[[list[Function]], str] | None = None
    reasoning: Tags | None = None
    reasons: bool = False  # whether the chat template knows the reasoning tags
    reasoning_key: str = ""  # in an earlier message, if the template reads no `reasoning_content`
    answer_start: str = ""  # what comes between the reasoning and the text
    tags: tuple[str, ...] = TOOL_CALL  # the call's markers, which an assistant's turn may hold
    ends: tuple[str, ...] = ()  # tokens that end a turn
    fields: dict[str, Field] = field(default_factory=dict)  # in place of the usual ones
    anchor: str = ""  # in place of the usual one

    def template(self, *, has_tools: bool) -> dict[str, Any] | None:
        """Returns the template for a stream, or None if the whole answer is text."""
        fields: dict[str, Field] = {}
        anchor = r"\Z"
        if self.reasoning:
            opening = re.escape(self.reasoning.open.rstrip())
            # Only an answer's first words open reasoning. Later, the tag is being talked about.
            opens = {"open_pattern": rf"\A\s*{opening}", "close": self.reasoning.close}
            fields["reasoning_content"] = opens
            anchor = rf"\A.*?(?={opening}\s*\Z|\Z)"
        if has_tools and self.call:
            whole = {"open_pattern": f"(?P<call>{self.call})", "close_pattern": ""}
            fields["tool_calls"] = whole | {"transform": "{call}"}
        if not (fields := fields | self.fields):
            return None
        # Text outside every field would be lost, unless there is a field that needs no opening.
        if all("open" in each or "open_pattern" in each for each in fields.values()):
            fields["text"] = {}
        return {"start_anchor_pattern": self.anchor or anchor, "fields": fields}


def format_of(chat_template: str, response_template: dict[str, Any] | None) -> Format:
    """Recognises a format by the markers in the chat template.

    Any other format is read by the tokenizer's own `response_template`, if it has one.
    """
    found = next((each for sign, each in SIGNS.items() if re.search(sign, chat_template)), None)
    found = found or (_described_by(response_template) if response_template else Format())
    if found.reasoning is None and THINK.close in chat_template:
        found = replace(found, reasoning=THINK)
    if found.reasoning and found.reasoning.close in chat_template:
        return replace(found, reasons=True)
    return found


def _described_by(template: dict[str, Any]) -> Format:
    loaded, fields = load_response_template(template), dict(template["fields"])
    thoughts = [fields.pop(name) for name in REASONING_FIELDS if name in fields]
    calls, found = fields.pop("tool_calls", None), Format(anchor=loaded.start_anchor_re.pattern)
    # Any other field is text to a client, so nothing must fail to read it.
    delimiters = "open", "open_pattern", "close", "close_pattern"
    fields |= {"reasoning_content": thoughts[0]} if thoughts else {}
    for name, each in fields.items():
        found.fields[name] = {k: v for k, v in each.items() if k in delimiters} | {"transform": ""}
    if thoughts and all(isinstance(thoughts[0].get(each), str) for each in Tags._fields):
        found = replace(found, reasoning=Tags(thoughts[0]["open"], thoughts[0]["close"]))
    if calls is None or (own := loaded.fields["tool_calls"]).open_re is None:
        return found
    close = own.close_re.pattern if own.close_re else r"\Z"
    starts, ends = own.open_literals or (), own.close_literals or ()
    return replace(
        found,
        call=rf"(?:{own.open_re.pattern}).*?(?:{close}|\Z)",
        readers=(calls,),
        call_starts=tuple(starts),
        tags=(*starts, *ends),
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _reader(opening: str, closing: str = "", content: str = "json", **arguments: Any) -> Field:
    """Returns a field that reads one call. If `opening` captures a name, the rest is arguments."""
    named = {"name": "{name}", "arguments": "{content}"}
    return {
        "open_pattern": rf"\A{opening}",
        "close_pattern": rf"{closing}\Z",
        "content": content,
        "content_args": arguments,
        "transform": {"function": named} if "(?P<name>" in opening else "{content}",
    }


def _quote_keys(call: str) -> str:
    """Gemma's keys are bare, and transformers quotes only those that are one word."""
    parts = call.split('<|"|>')
    key = re.compile(r'(?<=[{,])\s*([^\s{}\[\],:"][^{}\[\],:"\n]*):')
    parts[::2] = [key.sub(lambda found: f"{_json(found[1])}:", each) for each in parts[::2]]
    return '<|"|>'.join(parts)


_STRING = r'"(?:[^"\\]++|\\.?)*+(?:"|\Z)'
_NESTED = rf'(?P<nested>[\[{{](?:{_STRING}|[^\[\]{{}}"]++|(?&nested))*+(?:[\]}}]|\Z))'
_NAME = r"[\w.-]+"
# The format puts a line break on each side of a value. Any other whitespace is the value's own.
_PARAMETER = (
    r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)"
    r"(?:\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z)))"
)
_XML_END = r"</function>\s*(?:</tool_call>\s*)?"

# Hermes has JSON between the tags, and Qwen3.5 has XML. Their fine-tunes mix the two.
HERMES = Format(
    call=(
        rf"<tool_call>\s*(?:\{{(?:{_STRING}|(?!</?tool_call>).)*+"
        rf"|<function=(?:{_PARAMETER}|<parameter=.*|(?!</?tool_call>).)*+)"
        r"(?:</tool_call>|(?=<tool_call>)|\Z)"
    ),
    readers=(
        _reader("<tool_call>", "(?:</tool_call>)?"),
        _reader(
            rf"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?=(?:\s*{_PARAMETER})*+\s*{_XML_END}\Z)",
            _XML_END,
            "xml-inline",
            tag_pattern=_PARAMETER,
        ),
    ),
    call_starts=(TOOL_CALL.open,),
    write=lambda calls: "\n".join(f"<tool_call>\n{_json(each)}\n</tool_call>" for each in calls),
    reasoning=THINK,
    ends=("<|im_end|>",),
)
LLAMA = Format(
    call=(
        r'(?:\A|[;\n]|<\|python_tag\|>) *\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*'
        rf'"(?:parameters|arguments)":(?:{_STRING}|[^\[\]{{}}"]++|{_NESTED})*+(?:[\]}}]|\Z)'
    ),
    readers=(_reader(r"(?:;|<\|python_tag\|>)?\s*(?=\{)"),),
    call_starts=("<|python_tag|>",),
    has_bare_calls=True,
    tags=("<|python_tag|>",),
    ends=("<|eot_id|>", "<|eom_id|>"),
)
MISTRAL = Format(
    call=rf"\[TOOL_CALLS\]\s*(?:{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]\s*)?{_NESTED}",
    readers=(
        _reader(r"\[TOOL_CALLS\]"),
        _reader(rf"\[TOOL_CALLS\]\s*(?P<name>{_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]"),
    ),
    call_starts=("[TOOL_CALLS]",),
    write=lambda calls: "".join(
        f"[TOOL_CALLS]{each['name']}[ARGS]{_json(each['arguments'])}" for each in calls
    ),
    reasoning=Tags("[THINK]", "[/THINK]"),
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
OLDER_MISTRAL = replace(MISTRAL, write=lambda calls: f"[TOOL_CALLS]{_json(calls)}")
GEMMA = Format(
    call=(r'<\|tool_call>(?:<\|"\|>.*?(?:<\|"\|>|\Z)|(?!<tool_call\|>).)*+(?:<tool_call\|>|\Z)'),
    readers=(
        _reader(
            rf"<\|tool_call>call:(?P<name>{_NAME})",
            r"(?:<tool_call\|>)?",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
    ),
    respell=_quote_keys,
    call_starts=("<|tool_call>",),
    reasoning=Tags("<|channel>thought\n", "<channel|>"),
    tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    ends=("<turn|>", "<|tool_response>"),
)
# gpt-oss names a call's function either before its channel or after it.
_RECIPIENT = (
    rf"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>{_NAME})"
    r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|> ?)?\w*<\|message\|>"
)
HARMONY = Format(
    call=rf"{_RECIPIENT}.*?(?:<\|end\|>|\Z)",
    readers=(_reader(_RECIPIENT, r"(?:<\|end\|>)?"),),
    call_starts=("<|channel|>commentary to=", " to="),
    reasoning=Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    reasons=True,
    reasoning_key="thinking",
    answer_start="<|channel|>final<|message|>",
    tags=(),
    ends=("<|return|>", "<|call|>"),
    fields={
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "close_pattern": r"<\|end\|>|<\|start\|>assistant"
            r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|> ?\w+)?<\|message\|>"
        },
    },
)
# Each format, by a pattern that is found in its chat templates. The first that is found wins.
SIGNS = {
    r"<\|channel\|>": HARMONY,
    r"<\|tool_call>": GEMMA,
    r"\[ARGS\]": MISTRAL,
    r"\[TOOL_CALLS\]": OLDER_MISTRAL,
    r"(?s)\A(?!.*<arg_key>).*<tool_call>": HERMES,  # GLM has the same tags around its own format.
    r"<\|start_header_id\|>ipython": LLAMA,
}
