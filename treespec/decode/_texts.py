"""The requests' new tokens on the host, and stopping exactly where plain decoding does.

The requests of a group move in lockstep, so processors and stopping criteria get the very calls
that plain decoding makes. Where all of those are known to treat each row alone, every request is a
group of its own and moves at its own speed.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A call's settings. The commonest stopping rules are numbers, which cost no tensor work."""

    max_length: int  # with the prompt
    end_tokens: frozenset[int]
    pad: int | None  # what follows a stop; with None, a request runs on until its group stops
    criteria: Any  # the other rules: (input_ids, scores) to [B] booleans, or empty
    deadlines: list[Any]  # like those, but checked once a pass, and agreed across ranks
    sampled: bool
    seeded: bool  # the core samples, and not torch
    filters: dict[str, Any] = field(default_factory=dict)  # for the core's sampling
    warpers: Any = None  # the processors that `filters` stand for, which only kept scores need
    keeps_scores: bool
    keeps_logits: bool


class Group:
    def __init__(self, requests: list[int], input_ids: Tensor, processors: Any, rules: Rules):
        self.requests, self.input_ids, self.processors = requests, input_ids, processors
        self.rules, self.length = rules, input_ids.shape[1]
        self.texts: list[list[int]] = [[] for _ in requests]
        self.stopped = [False] * len(requests)
        self.generator: torch.Generator | None = None
        self.scores: tuple[Tensor, ...] | None = () if rules.keeps_scores else None
        self.logits: tuple[Tensor, ...] | None = () if rules.keeps_logits else None
        self.tokens = self.drafted = 0  # since the statistics last took them; without padding

    @property
    def done(self) -> bool:
        return all(self.stopped)

    def padding_members(self) -> list[int]:
        pads = self.rules.pad is not None
        return [member for member, stopped in enumerate(self.stopped) if stopped and pads]

    def append(self, chosen: list[int]) -> list[int]:
        """Emits a token for each request, or padding for one that has stopped, and returns them."""
        rules, tokens, padding = self.rules, list(chosen), self.padding_members()
        for member in padding:
            tokens[member] = rules.pad or 0
        self.length += 1
        self.tokens += len(tokens) - len(padding)
        stops = [False] * len(tokens)
        if self.processors or rules.criteria or rules.warpers:
            column = self.input_ids.new_tensor(tokens)[:, None]
            self.input_ids = torch.cat([self.input_ids, column], 1)
        if rules.criteria:
            stops = rules.criteria(self.input_ids, self.scores).tolist()
        for member, token in enumerate(tokens):
            self.texts[member].append(token)
            ends = token in rules.end_tokens or self.length >= rules.max_length
            self.stopped[member] |= ends or stops[member]
        return tokens


class Texts:
    """All groups' tokens, in the columns that plain decoding would have given."""

    def __init__(
        self, groups: list[Group], streamer: Any, sources: list[list[int]] | None = None
    ) -> None:
        """`sources` are the tokens that an encoder has read, which a drafter may copy from."""
        self.groups, self.rules, self.streamer = groups, groups[0].rules, streamer
        self.by_request = [text for group in groups for text in group.texts]
        self.sources = sources or [[] for _ in self.by_request]
        self.in_lockstep = len(groups[0].requests) > 1
        self._streamed = 0

    def unfinished(self) -> list[Group]:
        return [group for group in self.groups if not group.done]

    def live(self) -> list[int]:
        return [request for group in self.unfinished() for request in group.requests]

    def padding_requests(self) -> list[int]:
        """Those that have stopped, but move on with their group."""
        return [g.requests[member] for g in self.unfinished() for member in g.padding_members()]

    def remaining(self) -> list[int]:
        """Plain decoding emits a token even if the prompt is at the limit."""
        most = self.rules.max_length
        return [0 if g.done else max(1, most - g.length) for g in self.groups for _ in g.requests]

    def columns(self) -> int:
        """How many every request has reached, or will only ever pad."""
        running = [len(group.texts[0]) for group in self.unfinished()]
        return min(running, default=max(map(len, self.by_request)))

    def cut_short(self) -> None:
        """Ends every request where the slowest has got to."""
        end = self.columns()
        for text in self.by_request:
            del text[end:]
        for group in self.groups:
            group.stopped = [True] * len(group.requests)

    def stream(self) -> None:
        for at in range(self._streamed, self.columns() if self.streamer is not None else 0):
            column = [text[at] if at < len(text) else self.rules.pad for text in self.by_request]
            self.streamer.put(torch.tensor(column, device="cpu"))
            self._streamed += 1

    def sequences(self, prompts: Tensor) -> Tensor:
        return torch.cat([prompts, prompts.new_tensor(self.padded(), dtype=torch.long)], 1)

    def padded(self) -> list[list[Any]]:
        length = self.columns()
        return [text + [self.rules.pad] * (length - len(text)) for text in self.by_request]
