"""Seeing the noise that a torch generator will give, before the sampling asks for it."""

from collections import deque

import torch
from torch import Tensor


class NoiseAhead:
    """Draws from a copy of a generator on the CPU, and so leaves the generator itself alone.

    If other code draws from the generator in between, what was drawn ahead is dropped.
    """

    def __init__(self, generator: torch.Generator | None, size: int) -> None:
        self._generator, self._copy = generator or torch.default_generator, torch.Generator()
        self._size, self._state = size, self._generator.get_state()
        self._ahead: deque[tuple[Tensor, Tensor]] = deque()  # each draw, and the state after it

    def peek(self, depth: int) -> Tensor:
        """Returns the ``[size]`` noise of the draw that comes after `depth` others."""
        if not torch.equal(state := self._generator.get_state(), self._state):
            self._state, self._ahead = state, deque()
        while len(self._ahead) <= depth:
            self._copy.set_state(self._ahead[-1][1] if self._ahead else self._state)
            noise = torch.empty(self._size, dtype=torch.float32, device="cpu")
            self._ahead.append((noise.exponential_(generator=self._copy), self._copy.get_state()))
        return self._ahead[depth][0]

    def take(self, *, out: Tensor) -> bool:
        """Makes the generator's next draw, if that is known already. Returns whether it was."""
        is_known = bool(self._ahead) and out.numel() == self._size
        if is_known := is_known and torch.equal(self._generator.get_state(), self._state):
            noise, self._state = self._ahead.popleft()
            self._generator.set_state(self._state)
            out.copy_(noise.view_as(out))
        return is_known
