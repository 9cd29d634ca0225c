"""Prompts: Spec-Bench's questions, chats, or plain lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from treespec.cli._files import read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
MAX_PROMPTS = 100_000
TEXT_KEYS = "turns", "messages", "prompt"
_SPACE = re.compile(r"[\s\ufeff]*")


class Prompt(NamedTuple):
    id: str
    category: str
    chat: list[dict[str, str]]  # It ends with the user's message.
    later_turns: list[str]  # The user's next messages, each after the model's answer.


def read_prompts(path: str) -> list[Prompt]:
    text, suffix = read_text(path, is_prose=True), Path(path).suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml"):
        raise ValueError(f"{path}: give prompts as JSON, JSON lines, or a .txt of one a line")
    if text.count("\n") > 20 * MAX_PROMPTS:
        raise ValueError(f"{path} may have at most {MAX_PROMPTS} prompts")
    if suffix in (".json", ".jsonl") or re.match(r'\s*(\{|\[\s*[\[{"])', text):
        entries = list(_json_entries(text, path))
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [(f"line {number}", line.strip()) for number, line in lines if line.strip()]
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise ValueError(f"{path} must have 1 to {MAX_PROMPTS} prompts, got {len(entries)}")
    return [
        _prompt(entry, number, f"{path}, {where}")
        for number, (where, entry) in enumerate(entries, 1)
    ]


def every_nth(prompts: list[Prompt], step: int) -> list[Prompt]:
    """Counts within each category, so that none is left out."""
    seen: Counter[str] = Counter()
    chosen = []
    for prompt in prompts:
        if seen[prompt.category] % step == 0:
            chosen.append(prompt)
        seen[prompt.category] += 1
    return chosen


def _json_entries(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """From one JSON value, or several in a row. A list is one chat, or a list of prompts."""
    decoder, at, count = json.JSONDecoder(), 0, 0
    while (at := _SPACE.match(text, at).end()) < len(text) and count <= MAX_PROMPTS:  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON or JSON lines: {error}") from None
        for entry in value if isinstance(value, list) and not _is_chat(value) else [value]:
            count += 1
            yield f"prompt {count}", entry


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first


def _prompt(entry: Any, number: int, where: str) -> Prompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    keys = [key for key in TEXT_KEYS if fields.get(key) is not None]
    if len(keys) > 1:
        raise ValueError(f"{where}: the text could be {' or '.join(keys)}; keep one")
    if not keys:
        raise ValueError(
            f"{where}: expected one of the keys {', '.join(TEXT_KEYS)}, got {brief(list(fields))}"
        )
    if fields.get("tools"):
        raise ValueError(f"{where}: tools are not supported; write them into a message")
    given, later_turns = fields[keys[0]], []
    if _is_chat(given):
        chat = _chat(given, where)
    else:
        turns = given if keys == ["turns"] and isinstance(given, list) and given else [given]
        first, *later_turns = (_text(turn, where) for turn in turns)
        chat = [{"role": "user", "content": first}]
    if fields.get("system"):
        chat.insert(0, {"role": "system", "content": _text(fields["system"], where)})
    name, category = fields.get("question_id", fields.get("id", number)), fields.get("category")
    category = "" if category is None else str(category).strip()
    return Prompt(str(name), category or "prompts", chat, later_turns)


def _chat(messages: list[Any], where: str) -> list[dict[str, str]]:
    """Up to the user's last message, since a stored answer to it is what the model is to write."""
    chat = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"{where}: a message needs a role and content, got {brief(message)}")
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        chat.append({"role": message["role"], "content": content})
    while chat and chat[-1]["role"] != "user":
        chat.pop()
    if not chat:
        raise ValueError(f'{where}: no message has the role "user"')
    return [each | {"content": _text(each["content"], where, may_be_empty=True)} for each in chat]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _text(value: Any, where: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str) or not (value.strip() or may_be_empty):
        raise ValueError(f"{where}: expected text, got {brief(value)}")
    return value.encode(errors="replace").decode()  # JSON can spell half a character.
