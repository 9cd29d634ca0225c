"""What a drafter's candidates are worth, by its record."""

import numpy as np
import torch
from numpy.typing import NDArray

from treespec.core._tree import Tree
from treespec.decode._candidates import Candidates
from treespec.decode._sizing import Floats, Integers, Offer
from treespec.decode._step import Step
from treespec.decode._texts import Texts
from treespec.planning._calibration import Calibration


class Offers:
    def __init__(self, step: Step, texts: Texts) -> None:
        self.step, self.texts, self.calibration = step, texts, Calibration()
        self._rated: tuple[Tree, Candidates, list[int]] | None = None

    def make(self, candidates: Candidates | None, nodes: int, room: int, reach: Integers) -> Offer:
        """Rates the candidates, and hands them to the step. Without any, `nodes` count as good.

        No path that it offers has more than `reach` rows.
        """
        remaining, rules, self._rated = np.array(self.texts.remaining()), self.texts.rules, None
        if candidates is None:
            chances = np.ones((len(remaining), 1 + nodes))
            return Offer(chances, np.zeros(chances.shape, np.int64), remaining, room)

        # A request that only pads in lockstep must not hold the others back.
        padding = self.texts.padding_requests()
        rows = np.arange(candidates.tokens.shape[1])
        candidates.tokens[padding], candidates.parents[padding] = rules.pad or 0, (rows - 1).clip(0)
        trees = Tree(candidates.tokens, candidates.parents)
        logprobs, chances = self.calibration.rate(
            trees, *candidates[2:], reach - 1, self.step.target.vocabulary, rules.end_tokens
        )
        for at in padding:
            logprobs[at], chances[at] = 0, rows < reach[at]
        if not self.step.target.branching:
            aside = ~_best_chains(candidates.parents, chances)
            logprobs[aside], chances[aside] = -np.inf, 0
        self._rated = trees, candidates, padding

        device = self.step.logprobs.device
        tokens, parents = (torch.from_numpy(each).to(device) for each in candidates[:2])
        self.step.candidates.assign(tokens, parents)
        self.step.logprobs.copy_(torch.from_numpy(logprobs))
        return Offer(chances, trees.depths, remaining, room)

    def record(self, emitted: list[list[int]]) -> None:
        """Learns from each request's tokens since the last offer."""
        if self._rated is not None:
            trees, candidates, padding = self._rated
            real = [[] if at in padding else tokens for at, tokens in enumerate(emitted)]
            self.calibration.record(trees, *candidates[2:], real)


def _best_chains(parents: Integers, chances: Floats) -> NDArray[np.bool_]:
    """Marks in each tree the path with the most expected tokens."""
    chosen = np.zeros(chances.shape, bool)
    for marks, above, own in zip(chosen, parents.tolist(), chances.tolist(), strict=True):
        worth = [0.0] * len(own)
        for row in range(1, len(own)):
            worth[row] = own[row] and own[row] + worth[above[row]]
        row = worth.index(max(worth))
        while row:
            marks[row], row = True, above[row]
    chosen[:, 0] = True
    return chosen
