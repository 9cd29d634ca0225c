"""Reads sets of prompts. Each field of a prompt is used, refused, or named in a note."""

import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from treespec.cli._files import printable, read_text

BUILT_IN = Path(__file__).parents[2] / "training" / "prompts.jsonl"
MAX_PROMPTS = 100_000
MAX_VALUES = 1_000_000  # lists and objects in a file, each of which takes far more than its text
TEXT_KEYS = "turns", "messages", "prompt", "conversations", "conversation", "question", "input"
NAME_KEYS = "question_id", "prompt_id", "custom_id", "id"
SYSTEM_KEYS = "system", "instructions"
# Stored answers, and where a batch file would send a request. These are no part of a prompt.
OTHER_KEYS = "answer", "completion", "reference", "method", "url", "model"
OPENING_KEYS = *TEXT_KEYS, *NAME_KEYS, *SYSTEM_KEYS, "instruction", "category", "role"
TOOL_ROLES = "tool", "function", "observation", "ipython"
UNSUPPORTED = re.compile(
    r"(?i)(.*_)?(images?|img|audios?|videos?|tools|tool_calls|functions)(_.*)?"
)
SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_SPACE = re.compile(r"[\s\ufeff]*")


class Prompt(NamedTuple):
    id: str
    category: str
    chat: list[dict[str, str]]  # It ends with the user's message.
    later_turns: list[str]  # The user's next messages, each after the model's answer.


def read_prompts(path: str) -> list[Prompt]:
    text, suffix = read_text(path), Path(path).suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml"):
        raise ValueError(f"{path}: give prompts as JSON, JSON lines, or a .txt of one a line")
    if text.count("\n") > 20 * MAX_PROMPTS:
        raise ValueError(f"{path} may have at most {MAX_PROMPTS} prompts")
    is_named_json = suffix in (".json", ".jsonl")
    may_be_json = is_named_json or re.match(r'\s*(\{|\[\s*[\[{"])', text)
    if may_be_json and max(sum(map(text.count, "[{")), text.count(",") / 2) > MAX_VALUES:
        raise ValueError(f"{path} may have at most {MAX_VALUES} lists and objects")
    if is_named_json or (may_be_json and _starts_as_json(text)):
        entries = list(islice(_json_entries(text, path), MAX_PROMPTS + 1))
    elif "\0" in text:
        raise ValueError(f"{path} is not a text file, as it holds NUL characters")
    else:
        lines = ((f"line {n}", line.strip()) for n, line in enumerate(io.StringIO(text), 1))
        entries = list(islice((each for each in lines if each[1]), MAX_PROMPTS + 1))
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise ValueError(
            f"{path} must have 1 to {MAX_PROMPTS} prompts, got {len(entries) and 'more'}"
        )
    unused: set[str] = set()
    found = [_prompt(e, n, f"{path}, {where}", unused) for n, (where, e) in enumerate(entries, 1)]
    if not (prompts := [each for each in found if each.chat]):
        raise ValueError(f'{path}: no message has the role "user"')
    if left_out := [each.id for each in found if not each.chat]:
        _note(f"{path}: {len(left_out)} chats have no user's message, and are left out", left_out)
    if unused:
        _note(f"{path}: the model is not given these keys", sorted(unused))
    return prompts


def _starts_as_json(text: str) -> bool:
    """Whether the first line is JSON, whole or damaged, and not a prompt that quotes some JSON."""
    line = text.lstrip().partition("\n")[0].rstrip()
    if re.match(rf"""[\[\s]*\{{\s*["']({"|".join(OPENING_KEYS)})["']""", line):
        return True
    try:
        end = json.JSONDecoder().raw_decode(line)[1]
    except json.JSONDecodeError as error:  # The value may go on in the next line, or be cut off.
        return error.pos == len(line) or error.msg.startswith("Unterminated")
    except RecursionError:
        return True
    return bool(re.match(r"\s*,?\s*($|[\[{])", line[end:]))


def _note(what: str, names: list[str]) -> None:
    print(printable(f"{what}: {', '.join(names):.400}"), file=sys.stderr)


def every_nth(prompts: list[Prompt], step: int) -> list[Prompt]:
    """Takes every `step`-th prompt of each category, so that no category is left out."""
    seen: Counter[str] = Counter()
    chosen = []
    for prompt in prompts:
        if seen[prompt.category] % step == 0:
            chosen.append(prompt)
        seen[prompt.category] += 1
    return chosen


def in_batches(prompts: list[Prompt], size: int) -> list[list[Prompt]]:
    """The prompts of a batch have the same category and the same number of turns."""
    groups: dict[tuple[str, int], list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault((prompt.category, len(prompt.later_turns)), []).append(prompt)
    return [group[at : at + size] for group in groups.values() for at in range(0, len(group), size)]


def _json_entries(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Yields the prompts in one or more JSON values. A list is a chat, or a list of prompts."""
    decoder, at, count = json.JSONDecoder(), 0, 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON or JSON lines: {error}") from None
        for entry in value if isinstance(value, list) and not _is_chat(value) else [value]:
            count += 1
            yield f"prompt {count}", entry


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _prompt(entry: Any, number: int, where: str, unused: set[str]) -> Prompt:
    fields = dict(entry) if isinstance(entry, dict) else {"prompt": entry}
    if isinstance(fields.get("body"), dict):  # a line of one of OpenAI's batch files
        fields |= fields.pop("body")
    if isinstance(fields.get("instruction"), str):  # In Alpaca, `input` follows the instruction.
        parts = fields.pop("instruction"), fields.pop("input", None)
        fields["input"] = "\n\n".join(_text(each, where) for each in parts if each)
    keys = [key for key in TEXT_KEYS if fields.get(key) is not None]
    if len(keys) > 1:
        raise ValueError(f"{where}: the text could be {' or '.join(keys)}; keep one")
    if not keys:
        raise ValueError(
            f"{where}: expected one of the keys {', '.join(TEXT_KEYS)}, got {brief(list(fields))}"
        )
    _check_other_keys(
        fields, {*keys, *NAME_KEYS, *SYSTEM_KEYS, *OTHER_KEYS, "category"}, where, unused
    )
    given, later_turns = fields[keys[0]], []
    if _is_chat(given) or (given == [] and keys == ["conversations"]):
        chat = _chat(given, where, unused)
    else:
        turns = given if isinstance(given, list) and given else [given]
        first, *later_turns = (_text(turn, where) for turn in turns)
        chat = [{"role": "user", "content": first}]
    for key in SYSTEM_KEYS:
        if fields.get(key) and chat:
            chat.insert(0, {"role": "system", "content": _text(fields[key], where)})
    name = next((fields[key] for key in NAME_KEYS if key in fields), number)
    category = "" if fields.get("category") is None else fields["category"]
    return Prompt(_label(name), _label(category) or "prompts", chat, later_turns)


def _check_other_keys(fields: dict[str, Any], read: set[str], where: str, unused: set[str]) -> None:
    for key in (key for key, value in fields.items() if value and key not in read):
        if UNSUPPORTED.fullmatch(key[:100]):
            raise ValueError(f"{where}: it has {key}, but media and tools are not supported")
        unused.add(key)


def _label(value: Any) -> str:
    return printable(" ".join(str(value).split()))


def _chat(messages: list[Any], where: str, unused: set[str]) -> list[dict[str, str]]:
    """Returns the messages up to the user's last one, which the model is to answer."""
    chat = []
    for message in messages:
        keys = (
            ("from", "value") if _is_chat([message]) and "from" in message else ("role", "content")
        )
        if not isinstance(message, dict) or not isinstance(role := message.get(keys[0]), str):
            raise ValueError(f"{where}: a message needs a role and content, got {brief(message)}")
        content = message.get(keys[1])
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        rest = {key: value for key, value in message.items() if key not in keys}
        role = role.strip().lower()
        chat.append((SHAREGPT_ROLES.get(role, role), content, rest))
    if chat and (last := chat[-1][0]).startswith(TOOL_ROLES):
        raise ValueError(f"{where}: it ends in a message of {last}, but tools are not supported")
    while chat and chat[-1][0] != "user":
        # The assistant's messages are a stored answer. Any other would be missed.
        if (role := chat.pop()[0]) != "assistant":
            unused.add(f"{role} (after the user's last message)")
    for _, _, rest in chat:
        _check_other_keys(rest, set(), where, unused)
    return [{"role": role, "content": _text(c, where, may_be_empty=True)} for role, c, _ in chat]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _text(value: Any, where: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str) or not (value.strip() or may_be_empty):
        raise ValueError(f"{where}: expected text, got {brief(value)}")
    return value.encode(errors="replace").decode()  # JSON can hold a lone surrogate.
