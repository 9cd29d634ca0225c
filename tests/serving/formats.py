"""A small chat template for each format, with the real ones' quirks, and a call's spelling."""

import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tests.serving import hosting

TOOLS = "{% for t in tools or [] %}{{ t }}{% endfor %}"


class Family(NamedTuple):
    markers: list[str]
    template: str
    call: Callable[[str, dict], str]
    think: Callable[[str], str] | None = None
    text: Callable[[str], str] = str
    between: str = ""  # two calls


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def xml(name, arguments):
    values = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
    lines = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


# It drops calls, and all system messages but the first.
HERMES = Family(
    [],
    TOOLS
    + "Use <tool_call> after </think>.{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n",
    lambda name, given: f"<tool_call>\n{dumps({'name': name, 'arguments': given})}\n</tool_call>",
    think,
    between="\n",
)
# It takes one call a turn, and drops the text beside it.
LLAMA = Family(
    ["<|start_header_id|>", "<|python_tag|>", "<|eot_id|>"],
    TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}<|start_header_id|>ipython{% endif %}"
    "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls[1:] }}"
    "{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}<|eot_id|>"
    "{% endfor %}",
    lambda name, given: "<|python_tag|>" + dumps({"name": name, "parameters": given}),
)
# It has no system role, wants turns to alternate, and drops the text beside calls.
MISTRAL = Family(
    ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    TOOLS + "{# [/THINK] #}{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% else %}{{ m.content }}|{% endfor %}{% endfor %}",
    lambda name, given: f"[TOOL_CALLS]{name}[ARGS]{dumps(given)}",
    lambda text: f"[THINK]{text}[/THINK]",
)
WHOLE = TOOLS + "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
GEMMA = Family(
    ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    WHOLE + "{# <|tool_call> <channel|> #}",
    lambda name, given: f"<|tool_call>call:{name}{gemma(given)}<tool_call|>",
    lambda text: f"<|channel>thought\n{text}<channel|>",
)
HARMONY = Family(
    ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"],
    WHOLE + "{# <|channel|> #}<|start|>assistant",
    lambda name, given: (
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(given)}"
    ),
    lambda text: f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant",
    lambda text: f"<|channel|>final<|message|>{text}<|end|><|start|>assistant",
    "<|end|><|start|>assistant",
)
FAMILIES = {
    "hermes": HERMES,
    "qwen3.5": HERMES._replace(call=xml),
    "llama": LLAMA,
    "mistral": MISTRAL,
    "older mistral": MISTRAL._replace(
        template=MISTRAL.template.replace("[ARGS]", ""),
        call=lambda name, given: f"[TOOL_CALLS] {dumps([{'name': name, 'arguments': given}])}",
    ),
    "gemma": GEMMA,
    "harmony": HARMONY,
    "harmony, name first": HARMONY._replace(
        call=lambda name, given: (
            f" to=functions.{name}<|channel|>commentary json<|message|>{dumps(given)}"
        )
    ),
}


@cache
def tokenizer_of(name):
    family = FAMILIES[name]
    return hosting.tokenizer(hosting.MARKERS + family.markers, family.template)
