"""Records the target's hidden states and top logits while the engine decodes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._drafts import Drafts, DraftsMaker
from treespec.decode._protocols import Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._slots import Slots
from treespec.drafters._source import Step
from treespec.training._chats import Chat

TOP = 12  # how many logits are kept for each token


@dataclass
class _Recorded:
    """What was recorded for one request. Each list gains a tensor of one or more rows each pass."""

    states: list[Tensor]
    top_tokens: list[Tensor]
    top_logits: list[Tensor]


class Recorder(DraftsMaker):
    """Takes a drafter's place in an engine with ``nodes=0``, to record each pass's outputs."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self.records: dict[Request, _Recorded] = {}

    def drafts(self, slots: Slots) -> Drafts:
        return _Recording(self, slots)

    def take(self, request: Request) -> Chat | None:
        """Removes the request's record, and returns it as a chat (None if it has no tokens)."""
        if (record := self.records.pop(request, None)) is None:
            return None
        prompt, top_tokens, top_logits = (
            request.prompt,
            *map(torch.cat, (record.top_tokens, record.top_logits)),
        )
        states = torch.cat(record.states) if self.layers else None
        # Ctrl-C may have interrupted a step, so the tokens, logits and states can differ in length
        # by one token. Keep only the tokens that all three cover.
        count = min(len(request.tokens), len(top_logits))
        if states is not None:
            count = min(count, len(states) + 1 - len(prompt))
            states = states[: len(prompt) + count - 1]
        tokens = torch.tensor(prompt + request.tokens[:count], dtype=torch.int32)
        return Chat(tokens, top_tokens[:count], top_logits[:count], states) if count else None


class _Recording(Drafts):
    def __init__(self, recorder: Recorder, slots: Slots) -> None:
        super().__init__(slots)
        self._recorder = recorder
        # Each slot's record. It outlives its request, because a later request that reuses the
        # slot's prefix needs the hidden states of that prefix.
        self._records: dict[int, _Recorded] = {}

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        (request,), states = requests, []
        if self._recorder.layers:
            states = [_side_by_side(prefill.output.hidden_states)[0].cpu()]
            if prefill.memory is not None:
                states.insert(
                    0, torch.cat(prefill.memory)[: prefill.length - len(states[0])].clone()
                )
            shape = len(self.slots), states[0].shape[1]
            self._roots = self.workspace.buffer("recorded", shape, torch.bfloat16)
        tokens, logits = _top_logits(prefill.output.logits[0])
        record = _Recorded(states, [tokens], [logits])
        self._records[request.slot] = self._recorder.records[request] = record

    def memory(self, indices: slice) -> Any:
        return self._records[indices.start].states if indices.start is not None else None

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        if self._recorder.layers:
            self._roots.copy_(_side_by_side(output.hidden_states)[:, 0])

    def learn(self, step: Step) -> None:
        tokens, logits = _top_logits(step.logits)
        states = self._roots.to("cpu", copy=True) if self._recorder.layers else None
        for slot in step.counts.nonzero()[0].tolist():
            record, row = self._records[slot], int(step.starts[slot])
            record.top_tokens.append(tokens[row : row + 1])
            record.top_logits.append(logits[row : row + 1])
            record.states += [] if states is None else [states[slot : slot + 1].clone()]


def _side_by_side(states: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([each.to(states[0].device, torch.bfloat16) for each in states], -1)


def _top_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    values, tokens = logits.topk(min(TOP, logits.shape[1]))
    return tokens.to("cpu", torch.int32), values.to("cpu", torch.float32)
