"""Stores the chats that the model has written. They stay on disk, so memory use does not grow."""

import shutil
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from treespec.core._files import write_whole

MAX_STATE_BYTES, MAX_TOKENS = 2**32, 2**20


class Chat(NamedTuple):
    tokens: Tensor  # [T]: a prompt, and then an answer of A tokens
    top_tokens: Tensor  # [A, K]: the target's top K tokens at each position of the answer
    top_logits: Tensor  # [A, K]
    states: Tensor | None = None  # [T - 1, layers * H]: the hidden states that a head reads

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.top_tokens)

    def chances(self, temperature: float) -> Tensor:
        return (self.top_logits / temperature).softmax(-1)


class Chats:
    """A folder of numbered chats. Each has a file of tokens and logits, and may have one of states.

    When the hidden states exceed their limit, the oldest chats lose their states but keep their
    text. When the answers exceed `MAX_TOKENS`, the oldest chats are deleted.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # each answer's length, by chat number, oldest first
        self.answer_tokens: dict[int, int] = {}
        self.state_bytes: dict[int, int] = {}  # file sizes, for the chats that still have states
        # Copying a folder can add files such as "._0.text" and "0 (1).text", which are no chats.
        stems = (each.stem for each in folder.glob("*.text"))
        for number in sorted(map(int, filter(str.isdecimal, stems))):
            self._record_sizes(number, self.read(number))
        room = shutil.disk_usage(folder).free + sum(self.state_bytes.values())
        self.most_state_bytes = min(MAX_STATE_BYTES, room // 2)

    def __len__(self) -> int:
        return len(self.answer_tokens)

    @property
    def is_complete(self) -> bool:
        """Whether every chat planned for this folder was written to its end."""
        return (self._folder / "whole").exists()

    def mark_complete(self) -> None:
        (self._folder / "whole").touch()

    def clear(self) -> None:
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        self.answer_tokens, self.state_bytes = {}, {}

    def add(self, chat: Chat) -> None:
        number = 1 + next(reversed(self.answer_tokens), -1)
        # A full disk may have left a states file with this number and no text file.
        self._drop_states(number)
        if chat.states is not None:
            write_whole(
                self._path(number, "states"), safetensors.torch.save({"states": chat.states})
            )
        text = dict(zip(chat._fields, chat[:3], strict=False))
        write_whole(self._path(number, "text"), safetensors.torch.save(text))
        self._record_sizes(number, chat)
        while len(self.state_bytes) > 1 and sum(self.state_bytes.values()) > self.most_state_bytes:
            self._drop_states(next(iter(self.state_bytes)))
        while sum(self.answer_tokens.values()) > MAX_TOKENS:
            oldest = next(iter(self.answer_tokens))
            self._drop_states(oldest)
            self._path(oldest, "text").unlink()
            del self.answer_tokens[oldest]

    def read(self, number: int, *, with_states: bool = False) -> Chat:
        paths = [self._path(number, kind) for kind in ("text", "states")[: 1 + with_states]]
        try:
            parts = [safetensors.torch.load(each.read_bytes()) for each in paths]
            return Chat(**{name: tensor for each in parts for name, tensor in each.items()})
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"{paths[-1]} is damaged, so delete its folder: {error}") from None

    def _record_sizes(self, number: int, chat: Chat) -> None:
        self.answer_tokens[number] = len(chat.top_tokens)
        if (states := self._path(number, "states")).exists():
            self.state_bytes[number] = states.stat().st_size

    def _drop_states(self, number: int) -> None:
        self._path(number, "states").unlink(missing_ok=True)
        self.state_bytes.pop(number, None)

    def _path(self, number: int, kind: str) -> Path:
        return self._folder / f"{number}.{kind}"
