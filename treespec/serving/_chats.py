"""Makes sure that a chat template shows the model all of a chat.

Templates drop what they do not know, in silence. So a copy of the chat, with a label in each of its
pieces, is rendered first. If a label is lost, the chat is put in other words that mean the same.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import chain, groupby, product
from typing import Any

from treespec.serving._checks import RequestError
from treespec.serving._formats import Format
from treespec.serving._messages import Message, text_part
from treespec.serving._schemas import Tool

Chat = list[Message]
Render = Callable[[Chat, list[Tool]], str]


def fitted(chat: Chat, tools: list[Tool], form: Format, render: Render) -> Chat:
    """Returns the least changed chat of which `render` drops nothing, or refuses the request.

    If `render` fails for every wording, its first error is raised.
    """
    labels = _Labels()
    probe, probe_tools = [*map(labels.message, chat)], [*map(labels.tool, tools)]
    tried: list[Chat] = []
    losses: list[list[str]] = []
    errors: list[Exception] = []
    for changes in product(
        (list, _turns_joined, _results_from_user),
        (list, _one_call_a_turn, partial(_calls_in_text, form)),
        (list, _one_system_message, _system_from_user),
        (list, _names_in_text),
    ):
        reworded = partial(reduce, lambda messages, change: change(messages), changes[::-1])
        if (candidate := reworded(probe)) in tried:
            continue
        tried.append(candidate)
        try:
            prompt = render(candidate, probe_tools)
            lost = labels.lost(prompt) or [*_lost_media(candidate, probe_tools, prompt, render)]
        except Exception as error:  # Templates raise errors of every kind.
            errors.append(error)
            continue
        if not lost:
            return [_with_reasoning_as(form.reasoning_key, each) for each in reworded(chat)]
        losses.append(lost)
    if not losses:
        raise errors[0]
    problem = "cannot be shown to this model, as its chat template leaves that out"
    raise RequestError(min(losses, key=len)[0], problem)


def _with_reasoning_as(key: str, message: Message) -> Message:
    """gpt-oss shows the reasoning before a call, and refuses it beside text."""
    is_shown = key and "reasoning_content" in message and not message["content"]
    return message | {key: message["reasoning_content"]} if is_shown else message


class _Labels:
    """Labels the pieces of a chat. Reasoning gets none, as templates drop it on purpose."""

    def __init__(self) -> None:
        self._start, self._fields = f"L{uuid.uuid4().hex[:12]}", list[str]()

    def message(self, message: Message) -> Message:
        field, found = message["field"], dict(message)
        found["content"] = [
            text_part(each["text"] + self._new(field)) if each.get("text") else each
            for each in message["content"]
        ]
        # The names of an assistant and of a tool repeat what the rest of the chat says.
        if message.get("name") and message["role"] in ("user", "system"):
            found["name"] += self._new(f"{field}.name")
        if "tool_calls" in message:
            found["tool_calls"] = [self._call(each, field) for each in message["tool_calls"]]
        return found

    def tool(self, tool: Tool) -> Tool:
        function = tool["function"]
        return tool | {"function": function | {"name": function["name"] + self._new("tools")}}

    def lost(self, prompt: str) -> list[str]:
        """Returns the fields whose labels are not in the prompt."""
        found = {int(each) for each in re.findall(rf"{self._start}(\d+)L", prompt)}
        return [field for at, field in enumerate(self._fields) if at not in found]

    def _call(self, call: dict[str, Any], field: str) -> dict[str, Any]:
        function, field = call["function"], f"{field}.tool_calls"
        arguments = function["arguments"] | {"label": self._new(field)}
        name = function["name"] + self._new(field)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _new(self, field: str) -> str:
        self._fields.append(field)
        return f"{self._start}{len(self._fields) - 1}L"


def _lost_media(chat: Chat, tools: list[Tool], prompt: str, render: Render) -> Iterator[str]:
    """Media can hold no label. They are lost if the prompt is the same without them."""
    for at, message in enumerate(chat):
        for part in (each for each in message["content"] if each["type"] != "text"):
            without = message | {"content": [e for e in message["content"] if e is not part]}
            try:
                if render([*chat[:at], without, *chat[at + 1 :]], tools) == prompt:
                    yield part["field"]
            except Exception:  # A template that needs the part has not ignored it.
                continue


def _joined(messages: Chat) -> list[dict[str, Any]]:
    """Returns the messages' parts, with a blank line between texts."""
    parts, found = chain.from_iterable(each["content"] for each in messages), list[Any]()
    for is_text, run in groupby(parts, lambda each: each["type"] == "text"):
        alike = [*run]
        found += [text_part("\n\n".join(each["text"] for each in alike))] if is_text else alike
    return found


def _names_in_text(chat: Chat) -> Chat:
    return [
        {key: value for key, value in each.items() if key != "name"}
        | {"content": [text_part(f"{each['name']}:"), *each["content"]]}
        if each.get("name") and each["role"] in ("user", "system")
        else each
        for each in chat
    ]


def _one_system_message(chat: Chat) -> Chat:
    if not (systems := [each for each in chat if each["role"] == "system"]):
        return chat
    others = [each for each in chat if each["role"] != "system"]
    return [systems[0] | {"content": _joined(systems)}, *others]


def _system_from_user(chat: Chat) -> Chat:
    system, *others = chat = _one_system_message(chat)
    if system["role"] != "system":
        return chat
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined(chat[:2])}, *others[1:]]
    return [system | {"role": "user"}, *others]


def _one_call_a_turn(chat: Chat) -> Chat:
    """Gives each call a turn, followed by its result. Text beside calls gets its own turn too."""
    found: Chat = []
    waiting: dict[Any, Message] = {}  # turns whose results have not come yet, by the call's id
    for message in chat:
        if message["role"] == "tool" and message.get("tool_call_id") in waiting:
            found += [waiting.pop(message["tool_call_id"]), message]
            continue
        found += waiting.values()
        waiting, calls = {}, message.get("tool_calls", ())
        if message["content"] or not calls:
            found.append({key: value for key, value in message.items() if key != "tool_calls"})
        for at, call in enumerate(calls):
            keeps_reasoning = not (at or message["content"])
            turn = message if keeps_reasoning else {"role": message["role"], "content": []}
            name = call.get("id", at)
            waiting[at if name in waiting else name] = turn | {"tool_calls": [call]}
    return [*found, *waiting.values()]


def _calls_in_text(form: Format, chat: Chat) -> Chat:
    def rewritten(message: Message) -> Message:
        if form.write is None or "tool_calls" not in message:
            return message
        found = dict(message)
        calls = form.write([each["function"] for each in found.pop("tool_calls")])
        return found | {"content": _joined([message, {"content": [text_part(calls)]}])}

    return [*map(rewritten, chat)]


def _turns_joined(chat: Chat) -> Chat:
    """Joins messages that follow one another with the same role, for templates that take turns."""
    found: Chat = []
    for (role, has_calls), run in groupby(chat, lambda each: (each["role"], "tool_calls" in each)):
        messages = [*run]
        stay = role == "tool" or has_calls or len(messages) == 1
        found += messages if stay else [messages[0] | {"content": _joined(messages)}]
    return found


def _results_from_user(chat: Chat) -> Chat:
    return _turns_joined([e | {"role": "user"} if e["role"] == "tool" else e for e in chat])
