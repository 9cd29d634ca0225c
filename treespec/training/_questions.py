"""The prompts for the training chats: the user's own, or else questions that the model writes."""

import json
import random
import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

LONGEST_PROMPT, LONGEST_QUESTION = 2048, 32  # in tokens
# The model completes one of these openers into a question. Each {} is filled with a random word
# from its vocabulary, to vary the subjects.
OPENERS = """What is|What are the|How do I|How does|How can|Why|Why do|Explain how|Explain the
Describe the|Write a|Write a Python function|Write a short story about|Write a poem about|Give me
List|Can you|I need|I'm|Suggest|Compare|Tell me about|Who|When did|Where|Summarize|If a|Should I
Rewrite this sentence:|Draft an email|Is it|Imagine you are|Help me|Create a|Discuss the
What is the history of {}|Why is {}|How does {}|Tell me about {}|Write a story about {}
Write an essay on {}|Explain the role of {}|What are the effects of {}|Give me advice on {}
Describe {}|What do you think of {}|I have a question about {}|Who was the first {}"""
Messages = list[dict[str, str]]


class GivenChat(NamedTuple):
    chat: Messages  # It ends with the user's message.
    later_turns: Sequence[str] = ()


class Turn(NamedTuple):
    ids: list[int]
    is_answer: bool  # If false, the model is completing an opener into a user's question.


# A script drives one chat. It yields each turn's prompt, and is sent the tokens generated for it.
Script = Generator[Turn, list[int], None]


def read_prompts(given: Iterable[Any]) -> list[GivenChat]:
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        raise TypeError(f"prompts must be a list of texts or of chats, got {given!r:.60}")
    prompts = []
    for at, each in enumerate(given):
        chat = [{"role": "user", "content": each}] if isinstance(each, str) else each
        if not (isinstance(each, GivenChat) or _is_chat(chat)):
            raise TypeError(
                f"prompts[{at}] must be a text, or a list of messages with a role and a text as "
                f"their content, got {each!r:.60}"
            )
        prompts.append(each if isinstance(each, GivenChat) else GivenChat(chat))
    if not prompts:
        raise ValueError("prompts must not be empty; with None, the model writes its own")
    return prompts


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str)
            for each in value
        )
    )


class Questions:
    def __init__(self, tokenizer: Any, prompts: list[GivenChat] | None, limit: int) -> None:
        """`limit` is the longest prompt, in tokens, that leaves the model room for an answer."""
        self._tokenizer, self._limit = tokenizer, min(limit, LONGEST_PROMPT)
        self._rng, self._prompts = random.Random(), prompts or []
        words = (tokenizer.decode([each]).strip() for each in range(min(len(tokenizer), 2**15)))
        self._words = [each for each in words if re.fullmatch("[A-Za-z]{6,}", each)] or ["a"]
        self.longest = 4 * LONGEST_QUESTION  # an estimate of the longest prompt, in tokens
        if prompts:
            encoded = ((each, self._encode(each.chat)) for each in prompts)
            fitting = [(each, len(ids)) for each, ids in encoded if self._fits(ids)]
            self._prompts = [each for each, _ in fitting]
            lengths = (self._limit if each.later_turns else length for each, length in fitting)
            self.longest = max([self.longest, *lengths])
            about = f"prompts have over {self._limit} tokens or are empty"
            if not self._prompts:
                raise ValueError(f"all {about}")
            if skipped := len(prompts) - len(self._prompts):
                warnings.warn(f"{skipped} {about}, and are left out", RuntimeWarning, 4)

    def split(self, held_out: int) -> tuple[list[Script], Iterator[Script]]:
        """Returns scripts for up to `held_out` held-out chats, and endless scripts for training.

        The user's prompts are split in the same way in every run.
        """
        prompts = random.Random(0).sample(self._prompts, len(self._prompts))
        taken = min(held_out, len(prompts) // 8)
        first = [self._script_for(GivenChat(each.chat)) for each in prompts[:taken]]
        return first or [self._invented_script() for _ in range(held_out)], self._endless(
            prompts[taken:]
        )

    def unseen(self) -> list[list[int]]:
        """Returns the open questions of `treespec bench`, or none if the user gave prompts.

        The model's own questions resemble each other, so held-out ones would flatter a drafter.
        """
        lines = Path(__file__).with_name("prompts.jsonl").read_text("utf-8").splitlines()
        texts = [each["prompt"] for each in map(json.loads, lines) if each["category"] == "chat"]
        encoded = (self._encode([{"role": "user", "content": each}]) for each in texts)
        return [] if self._prompts else list(filter(self._fits, encoded))

    def _endless(self, prompts: list[GivenChat]) -> Iterator[Script]:
        for _ in count():
            self._rng.shuffle(prompts)
            yield from map(self._script_for, prompts) if prompts else [self._invented_script()]

    def _script_for(self, prompt: GivenChat) -> Script:
        chat = list(prompt.chat)
        for later in (*prompt.later_turns, ""):
            if not self._fits(ids := self._encode(chat)):
                return
            answer = self._tokenizer.decode((yield Turn(ids, True)), skip_special_tokens=True)
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": later}]

    def _invented_script(self) -> Script:
        tokenizer, rng = self._tokenizer, self._rng
        opener = rng.choice(re.split(r"[|\n]", OPENERS)).format(rng.choice(self._words))
        ids = tokenizer.encode(opener)
        if tokenizer.chat_template:
            whole = tokenizer.apply_chat_template(
                [{"role": "user", "content": opener}], tokenize=False
            )
            ids = tokenizer.encode(whole.rpartition(opener)[0] + opener, add_special_tokens=False)
        rest = yield Turn(ids[-self._limit :] or [0], False)
        question = opener + tokenizer.decode(rest, skip_special_tokens=True).partition("\n")[0]
        ids = self._encode([{"role": "user", "content": question}]) or ids + rest
        yield Turn(ids[-self._limit :], True)

    def is_unfinished(self, question: list[int]) -> bool:
        return not re.search(r"[?\n]", self._tokenizer.decode(question[-1:]))

    def _encode(self, chat: Messages) -> list[int]:
        """Encodes the chat. Without a chat template, its messages are joined as paragraphs."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer.encode("\n\n".join(each["content"] for each in chat)))
        try:
            return list(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refuses {chat!r:.80}: {error}") from None

    def _fits(self, ids: list[int]) -> bool:
        return 0 < len(ids) <= self._limit
