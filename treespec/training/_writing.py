"""Has the model write chats, many at a time, through the engine."""

import random
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch

from treespec.decode._request import Request
from treespec.decode._stats import Stats
from treespec.engine._engine import Engine
from treespec.targets._models import device_of, position_limit, text_config
from treespec.training._chats import Chats
from treespec.training._questions import LONGEST_QUESTION, GivenChat, Questions, Script, Turn
from treespec.training._recording import Recorder

LONGEST_ANSWER, HELD_OUT_CHATS = 256, 20
CPU_BATCH, CPU_CACHE_BYTES, ACCELERATOR_BATCH = 48, 2**31, 256
# A drafter should guess the model's likeliest text, so answers are sampled at a low temperature,
# just enough to vary them.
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
        prompts: list[GivenChat] | None,
        layers: tuple[int, ...],
        chats: Chats,
        held_out: Chats,
    ) -> None:
        self._chats, self._held_out, self._has_states = chats, held_out, bool(layers)
        questions = self._questions = Questions(tokenizer, prompts, position_limit(model) * 3 // 4)
        self.unseen = questions.unseen()
        self._batch = _batch_size(model, questions.longest + LONGEST_ANSWER)
        first, others = questions.split(HELD_OUT_CHATS)
        if held_out.is_complete and (not layers or len(held_out.state_bytes) == len(held_out)):
            first = []
        else:
            held_out.clear()
        self._held_out_left, self._rng = len(first), random.Random()
        # Held-out and training chats alternate, so that even a slow model soon has one of each.
        pairs = (((each, True), (next(others), False)) for each in first)
        self._scripts = chain(chain.from_iterable(pairs), zip(others, repeat(False)))
        self._recorder, self._stats = Recorder(layers), Stats()
        self._engine = Engine(
            model, max_batch=self._batch, drafter=self._recorder, nodes=0, stats=self._stats
        )
        self._engine.weights_may_change = False
        self._running: dict[Request, _Running] = {}

    def step(self) -> None:
        # Unless the model takes trees, the engine decodes one request at a time, so two are enough.
        # At most 8 chats are added in a step, because starting each one takes time.
        batch = self._batch if self._stats.method == "tree" else 2
        for _ in range(min(8, batch - len(self._running))):
            script, is_held_out = next(self._scripts)
            self._queue_next_turn(script, None, is_held_out)
        for request in self._engine.step():
            if request.error is not None:
                raise request.error
            if self._stats.method == "plain":
                raise ValueError(f"no drafter can help this model, as {self._stats.reason}")
            if request.finish_reason:
                script, _, is_held_out = self._store(request)
                self._queue_next_turn(script, request.tokens, is_held_out)
            elif not (
                self._running[request].turn.is_answer
                or self._questions.is_unfinished(request.tokens)
            ):
                self._engine.abort(request)

    @property
    def has_answers(self) -> bool:
        """Whether `close` would leave at least one training chat and one held-out chat."""
        begun = {
            running.is_held_out
            for r, running in self._running.items()
            if running.turn.is_answer and r.tokens
        }
        stored = self._chats.state_bytes if self._has_states else self._chats
        return bool((False in begun or stored) and (True in begun or self._held_out))

    def close(self) -> None:
        """Stores the answers that have begun, and frees the engine's cache."""
        for request in list(self._running):
            self._store(request)
        self._engine.close()

    def _store(self, request: Request) -> _Running:
        running, chat = self._running.pop(request), self._recorder.take(request)
        if running.turn.is_answer and chat is not None:
            (self._held_out if running.is_held_out else self._chats).add(chat)
        return running

    def _queue_next_turn(self, script: Script, tokens: list[int] | None, is_held_out: bool) -> None:
        """Sends `tokens` to the script (None starts it), and queues its next turn if it has one."""
        try:
            turn = next(script) if tokens is None else script.send(tokens)
        except StopIteration:
            self._held_out_left -= is_held_out
            if is_held_out and not self._held_out_left:
                self._held_out.mark_complete()
            return
        settings: dict[str, Any] = QUESTION | {"max_new_tokens": LONGEST_QUESTION}
        if turn.is_answer:
            settings = (GREEDY if is_held_out else ANSWER) | {"max_new_tokens": LONGEST_ANSWER}
        settings |= ONE_TEXT | {"seed": self._rng.getrandbits(63)}
        request = self._engine.add(turn.ids, cache_key="all", **settings)
        self._running[request] = _Running(script, turn, is_held_out)


def _batch_size(model: Any, longest: int) -> int:
    """Returns how many chats to decode at once.

    That is enough to keep the device busy, or fewer if their KV cache would not fit. Every slot is
    counted with room for the longest chat, and some to spare.
    """
    config, device = text_config(model), device_of(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = size * (getattr(config, "num_key_value_heads", None) or heads)
    token_bytes = 2 * config.num_hidden_layers * width * model.dtype.itemsize
    most, room, tokens = CPU_BATCH, CPU_CACHE_BYTES, longest + 256
    if device.type == "cuda":
        most, room, tokens = (
            ACCELERATOR_BATCH,
            torch.cuda.mem_get_info(device)[0] // 4,
            longest + 1024,
        )
    return max(2, min(most, int(room / token_bytes / tokens)))
