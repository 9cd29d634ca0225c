"""Keeps what a client typed as text, even if it spells one of the model's control tokens.

transformers can do this only for a whole chat. An assistant's turn must keep its reasoning tags and
calls, so the chat is marked here, and transformers' tokenizer then encodes the marks.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from transformers.utils.chat_template_utils import _get_control_token_patterns, mark_control_tokens

from treespec.serving._formats import THINK, Format
from treespec.serving._messages import Message

START, _, END = mark_control_tokens("x", re.compile("x"))


class ControlTokens:
    def __init__(self, tokenizer: Any, chat_template: Iterable[str], form: Format) -> None:
        tokenizer.sanitize_control_tokens = False  # It would mark the tags that are kept here.
        tokens = {token for each in chat_template for token in tokenizer._get_control_tokens(each)}
        # A format whose reasoning is a turn of its own has no tags that are safe inside a turn.
        tags = "".join((*form.tags, *(form.reasoning or THINK))) if form.tags else ""
        self._all = _get_control_token_patterns(tuple(sorted(tokens)))[0]
        others = (each for each in sorted(tokens) if each not in tags)
        self._not_tags = _get_control_token_patterns(tuple(others))[0]
        start, end = (
            "|".join(re.escape(write(each)[1:-1]) for write in (repr, json.dumps))
            for each in (START, END)
        )
        self._escaped = re.compile(f"(?:{start})({self._all.pattern})(?:{end})")

    def marked(self, value: Any) -> Any:
        """Marks the control tokens in a JSON value, and in its keys."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self.marked, value)]
        return mark_control_tokens(value, self._all)

    def marked_message(self, message: Message) -> Message:
        pattern = self._not_tags if message["role"] == "assistant" else self._all
        texts = [each["text"].strip() for each in message["content"] if "text" in each]
        # A template may join the parts into a token. A lone mark keeps them apart.
        joined = len(pattern.findall("".join(texts))) if texts[1:] else 0
        end = START * (joined and joined > sum(len(pattern.findall(each)) for each in texts))
        parts = [
            each | {"text": mark_control_tokens(each["text"], pattern) + end}
            if "text" in each
            else each
            for each in message["content"]
        ]
        return dict(self.marked(message | {"content": []}), content=parts)

    def restored(self, prompt: str) -> str:
        """Restores the marks that a template has escaped, as by printing a tool as a dict."""
        return self._escaped.sub(rf"{START}\1{END}", prompt)
