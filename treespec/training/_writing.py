"""The model writes chats, many at a time, through the engine."""

import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from treespec.decode._request import Request
from treespec.decode._stats import Stats
from treespec.hf._scheduler import Scheduler
from treespec.targets._models import device_of, position_limit, text_config
from treespec.training._chats import Chats
from treespec.training._questions import LONGEST_QUESTION, Prompt, Questions, Script, Turn
from treespec.training._recording import Recorder

LONGEST_ANSWER, HELD_OUT_CHATS = 256, 20
CPU_BATCH, CPU_CACHE_BYTES, ACCELERATOR_BATCH = 48, 2**31, 256
# A drafter is to guess a model's likeliest text, so answers are sampled only enough to vary them.
QUESTION = {"do_sample": True, "temperature": 1.0, "top_k": 40, "top_p": 1.0}
ANSWER = QUESTION | {"temperature": 0.5}
GREEDY = {"do_sample": False} | dict.fromkeys(("temperature", "top_k", "top_p"))
ONE_TEXT = {"num_beams": 1, "num_return_sequences": 1, "max_length": None, "stop_strings": None}


class _Running(NamedTuple):
    script: Script
    turn: Turn
    is_held_out: bool


class Writer:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: list[Prompt] | None,
        layers: tuple[int, ...],
        chats: Chats,
        held_out: Chats,
    ) -> None:
        self._chats, self._held_out, self._batch = chats, held_out, _batch_size(model)
        self._questions = Questions(tokenizer, prompts, position_limit(model) * 3 // 4)
        first, self._others = self._questions.split(HELD_OUT_CHATS)
        self._first: Iterator[Script] = iter(first[len(held_out) :])
        self._recorder, self._stats = Recorder(layers), Stats()
        options = {"drafter": self._recorder, "nodes": 0, "stats": self._stats}
        self._engine = Scheduler(model, self._batch, None, options)
        self._running: dict[Request, _Running] = {}

    def step(self) -> None:
        if len(self._running) < self._batch:  # A few at a time, or a slow model's step is long.
            for _ in range(min(8, self._batch - len(self._running))):
                script = next(self._first, None)
                self._go_on(script or next(self._others), None, script is not None)
        for request in self._engine.step():
            if request.error is not None:
                raise request.error
            if self._stats.method == "plain":
                raise ValueError(f"no drafter can help this model, as {self._stats.reason}")
            if request.finish_reason:
                script, _, is_held_out = self._store(request)
                self._go_on(script, request.tokens, is_held_out)
            elif not (
                self._running[request].turn.is_answer or self._questions.goes_on(request.tokens)
            ):
                self._engine.abort(request)

    @property
    def has_answers(self) -> bool:
        """Whether `close` would leave something both to train on and to measure on."""
        begun = {
            own.is_held_out for r, own in self._running.items() if own.turn.is_answer and r.tokens
        }
        return bool((False in begun or self._chats) and (True in begun or self._held_out))

    def close(self) -> None:
        """Stores the answers that have begun, and frees the engine's cache."""
        for request in list(self._running):
            self._store(request)
        self._engine.close()

    def _store(self, request: Request) -> _Running:
        own, chat = self._running.pop(request), self._recorder.take(request)
        if own.turn.is_answer and chat is not None:
            (self._held_out if own.is_held_out else self._chats).add(chat)
        return own

    def _go_on(self, script: Script, tokens: list[int] | None, is_held_out: bool) -> None:
        with suppress(StopIteration):
            turn = next(script) if tokens is None else script.send(tokens)
            settings: dict[str, Any] = QUESTION | {"max_new_tokens": LONGEST_QUESTION}
            if turn.is_answer:
                settings = (GREEDY if is_held_out else ANSWER) | {"max_new_tokens": LONGEST_ANSWER}
            settings |= ONE_TEXT | {"seed": random.SystemRandom().getrandbits(63)}
            job = self._engine.read(turn.ids, "all", settings)
            self._engine.queue([job])
            self._running[job.request] = _Running(script, turn, is_held_out)


def _batch_size(model: Any) -> int:
    """As many chats as keep the device busy, if their keys and values fit."""
    config, device = text_config(model), device_of(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    token_bytes = 2 * config.num_hidden_layers * config.hidden_size * share * model.dtype.itemsize
    most, room = CPU_BATCH, CPU_CACHE_BYTES
    if device.type == "cuda":
        most, room = ACCELERATOR_BATCH, torch.cuda.mem_get_info(device)[0] // 8
    return max(2, min(most, int(room / token_bytes / (2 * LONGEST_ANSWER))))
