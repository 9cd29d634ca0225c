"""A model on a CPU drafts for itself, through a 4-bit copy that reads the model's own KV cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._noise import NoiseAhead
from treespec.decode._request import Request, Rule
from treespec.decode._slots import Slots
from treespec.drafters._protocol import Drafter, Drafting
from treespec.drafters._source import Step
from treespec.planning._account import Account
from treespec.speculation._refiner import Refiner
from treespec.targets.cpu._kept_copy import KeptCopy
from treespec.targets.cpu._target import CpuTarget

MAX_REQUESTS = 4  # With more, the copy's passes are no longer bound by memory.
CHECKED_EVERY = 64  # in steps: whether the weights have changed


@dataclass(frozen=True)
class NamedLookup:
    """What the names "self" and "lookup" load: a lookup, always with the copy or never."""

    lookup: Drafter | None  # None for the default one
    with_copy: bool

    def start(self, prompt: list[int]) -> Drafting:
        raise TypeError('"self" and "lookup" are drafters only for treespec.hf and its commands')


class SelfDrafts(Refiner):
    def __init__(
        self, kept: KeptCopy, target: CpuTarget, slots: Slots, *, is_forced: bool, is_timed: bool
    ) -> None:
        """Unless it `is_timed`, its trees depend on no earlier call."""
        super().__init__(len(slots), kept.account if is_timed else Account(), "self")
        self.kept, self.target, self.slots, self.is_forced = kept, target, slots, is_forced
        self._steps, self._with_noise = 0, dict[int, Request]()
        kept.check(target.cpu_model, at_once=not is_timed)

    def is_ready(self) -> bool:
        if len(self.slots.running) > MAX_REQUESTS and not self.is_forced:
            return False
        self.is_steady, self._live = self.kept.copy is not None, self.slots.remaining > 0
        if not self.is_steady:
            tokens_left = int(self.slots.remaining.max())
            self.kept.make(self.target.cpu_model, tokens_left, at_once=self.is_forced)
        self._copy = self.kept.copy  # Another thread may free the model's during the step.
        return self._copy is not None

    def run(self, tree: Tree, new: int) -> Tensor:
        assert self._copy is not None
        return self.target.draft(self._copy, tree, new, self._live)

    def noise(self, slot: int, depth: int, size: int) -> NDArray[np.float32] | None:
        request = self.slots.requests[slot]
        if request is None or request.sampling.rule != Rule.TORCH:
            return None
        # A batch in lockstep draws all its noise at once, through its first request.
        count = 1 if request.group is None else len(request.group.input_ids)
        first = request if count == 1 else self.slots.running[0]
        if first.noise is None:
            first.noise = NoiseAhead(first.sampling.generator, count * size)
            self._with_noise[first.slot] = first
        noise: NDArray[np.float32] = first.noise.peek(depth).numpy().reshape(count, size)
        return noise[slot - first.slot, :]

    def remove(self, slot: int) -> None:
        if (request := self._with_noise.pop(slot, None)) is not None:
            request.noise = None

    def learn(self, step: Step) -> None:
        self._copy, self._steps = None, self._steps + 1
        if self._steps % CHECKED_EVERY == 0:
            self.kept.check(self.target.cpu_model)
