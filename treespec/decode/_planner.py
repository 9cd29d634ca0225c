"""Turning a drafter's candidates into the trees that a step verifies."""

from typing import NamedTuple

import numpy as np

from treespec.core._prune import prune
from treespec.core._tree import Tree
from treespec.decode._candidates import Candidates
from treespec.decode._protocols import UNBOUNDED, Booleans, Integers, Target
from treespec.decode._sizing import Batching, FixedSize, Floats, Prospects, Size
from treespec.decode._slots import Slots
from treespec.planning._calibration import Calibration


class Plan(NamedTuple):
    tree: Tree  # on the host
    size: Size
    drafted: tuple[Tree, Candidates] | None  # the unpruned trees, for the calibration to learn from


class Planner:
    def __init__(self, target: Target, slots: Slots, sizing: FixedSize, *, closed: bool) -> None:
        """In a `closed` batch no request joins later, and the caller waits for all of them."""
        self.target, self.slots, self.sizing, self.closed = target, slots, sizing, closed
        self.calibration = Calibration()
        self.pause = UNBOUNDED  # the cache length at which to pause; no path may go past it

    def plan(self, candidates: Candidates | None, room: int) -> Plan:
        slots, group = self.slots, self.slots.running()[0].group
        in_lockstep = group is not None and group.in_lockstep
        batching = Batching(self.target.packs, in_lockstep, slots.workspace.captured, self.closed)
        roots = slots.root[:, None]
        if candidates is None:
            size = batching.size(np.zeros(len(slots), np.int64), slots.remaining, room)
            return Plan(Tree(roots, np.zeros_like(roots)), size, None)
        trees, logprobs, chances = self._score_candidates(candidates)
        size = self.sizing.choose(Prospects(chances, trees.depths, slots.remaining, room), batching)
        tree = prune(trees, logprobs, nodes=size.width - 1, budget=size.budget).tree
        # Whatever the drafter wrote, make every token one that the model can embed, and make the
        # root the last emitted token.
        np.clip(tree.tokens, 0, self.target.vocabulary - 1, out=tree.tokens)[:, :1] = roots
        return Plan(tree, size, (trees, candidates))

    def learn(self, plan: Plan, emitted: list[list[int]]) -> None:
        if plan.drafted is not None:
            trees, candidates = plan.drafted
            self.calibration.record(trees, candidates.logprobs, candidates.sources, emitted)

    def _score_candidates(self, candidates: Candidates) -> tuple[Tree, np.ndarray, Floats]:
        """Returns the trees, each row's calibrated log-probability, and the chance of its path.

        The chance is 0 for a row past a length limit or an EOS token. Such a row is not verified,
        so no accepted path can run past either.
        """
        slots, rows = self.slots, np.arange(candidates.tokens.shape[1])
        reach = np.minimum(slots.remaining, self.pause - slots.past)
        if (in_cache := self.target.reach(slots.past)) is not None:
            reach = np.minimum(reach, in_cache)
        # A finished request in a lockstep batch emits only padding. It gets a chain of pad tokens,
        # which is always accepted, so that it does not hold the others back.
        pads = {r.slot: r.group.pad for r in slots.running() if r.finish_reason and r.group}
        for at, pad in pads.items():
            candidates.tokens[at], candidates.parents[at] = pad or 0, (rows - 1).clip(0)
        trees = Tree(candidates.tokens, candidates.parents)
        ends = [() if each is None else each.end_tokens for each in slots.requests]
        logprobs, chances = self.calibration.rate(
            trees, candidates.logprobs, candidates.sources, reach - 1, self.target.vocabulary, ends
        )
        for at in pads:
            logprobs[at], chances[at] = 0, rows < reach[at]
        if not self.target.branching:
            aside = ~_best_chains(candidates.parents, chances)
            logprobs[aside], chances[aside] = -np.inf, 0
        return trees, logprobs, chances


def _best_chains(parents: Integers, chances: Floats) -> Booleans:
    """Returns ``[B, width]`` booleans that mark each tree's path with the most expected tokens."""
    chosen = np.zeros(chances.shape, bool)
    for marks, above, chance in zip(chosen, parents.tolist(), chances.tolist(), strict=True):
        worth = [0.0] * len(chance)
        for row in range(1, len(chance)):
            worth[row] = chance[row] and chance[row] + worth[above[row]]
        row = worth.index(max(worth))
        while row:
            marks[row], row = True, above[row]
    chosen[:, 0] = True
    return chosen
