"""How many rows a step has, how the requests share them, and whether to draft at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.decode._protocols import Integers
from treespec.planning._costs import speedups
from treespec.planning._timing import KNOTS, CostCurve, FixedCurve

WIDEST = 64
FEWEST_CAPTURED = 16  # Fewer drafted rows save a GPU nothing, and each shape costs a capture.
MOST_DRAFTED = 1024  # nodes in a step, over all requests. No device verifies more for free.
LONGEST_REST = 64  # in steps
PRIOR_WEIGHT = 6.0  # of the drafter's own estimate, in tokens
FADING = 0.9

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Prospects:
    """What the candidates of a step are worth."""

    chances: Floats  # [B, M]: that each row is accepted; 0 for one of no use
    depths: Integers  # [B, M]
    remaining: Integers  # [B]: 0 for a finished request
    room: int  # the widest tree that the model can take


class Size(NamedTuple):
    width: int
    rows: int
    budget: Integers  # each request's nodes


@dataclass(frozen=True)
class Batching:
    """What sizes a step can have."""

    packs: bool  # A request takes only its own rows, and a finished one none.
    lockstep: bool  # A depth counts only if every request reaches it.
    captured: bool  # Each shape is a graph, so there must be few.
    closed: bool = True  # All requests are awaited together, so the slowest one matters most.

    def size(self, budget: Integers, remaining: Integers, room: int, width: int = 0) -> Size:
        """The least size that holds these nodes. Under graphs, `width` fixes its width."""
        batch, live = len(budget), int(np.count_nonzero(remaining))
        budget = np.minimum(budget, room - 1) * (remaining > 0)
        rows, widest = live + int(budget.sum()), 1 + int(budget.max())
        if self.captured and width:
            widest, rows = width, _power_of_two(live) * width
        elif self.captured:
            rows = self.bucket(rows, live)
            widest = self.captured_width(rows, batch) if self.packs else self.bucket(widest, 1)
            widest = widest if budget.any() else 1
        widest = min(widest, room)
        rows = min(rows, batch * widest) if self.packs else batch * widest
        return Size(widest, rows, np.minimum(budget, widest - 1))

    def weights(self, remaining: Integers) -> Floats:
        """What each request's progress is worth."""
        weights = (remaining / remaining.max()) ** 2.0 if self.closed else 1.0 * (remaining > 0)
        return np.asarray(weights / weights.sum())

    def bucket(self, rows: int, live: int) -> int:
        return _power_of_two(max(rows, FEWEST_CAPTURED) if rows > live else rows)

    def captured_width(self, rows: int, batch: int) -> int:
        """One for each number of rows: up to four times an even share."""
        return min(WIDEST, rows, max(FEWEST_CAPTURED, _power_of_two(4 * rows // batch)))


class Credit:
    """What some drafting has gained of late, less its cost. In debt it rests, for ever longer."""

    def __init__(self, balance: float, longest: int = LONGEST_REST) -> None:
        self.balance, self.longest, self._next_rest = balance, longest, 2

    def book(self, amount: float, wasted_steps: int = 0) -> int:
        """Returns the steps to rest for. One slow moment of a busy machine must not give many."""
        self.balance, rest = min(self.balance + amount, 4), 0
        if self.balance < 0:
            rest = min(max(self._next_rest, min(wasted_steps, 8 * self._next_rest)), self.longest)
            self.balance, self._next_rest = 0, min(2 * self._next_rest, self.longest)
        elif self.balance > 2:
            self._next_rest = 2
        return rest


class FixedSize:
    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.resting = 0  # the steps still to take without drafts, since they have not paid
        self.drafting_cost = 0.0  # the tokens that a step's drafting time is worth, if timed
        self.drafting_share = 0.0  # of the last step's time

    def budget(self, requests: int = 1) -> int:
        """The nodes to ask the drafter for, for each request."""
        return self.nodes

    def choose(self, prospects: Prospects, batching: Batching) -> Size:
        usable = np.count_nonzero(prospects.chances[:, 1:], axis=1)
        return batching.size(
            np.minimum(usable, self.nodes), prospects.remaining, prospects.room, 1 + self.nodes
        )

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        """Takes note of a step: a request's mean tokens, and the seconds if they were typical."""


class AdaptiveSize(FixedSize):
    """Takes the rows with the most expected tokens for their cost."""

    def __init__(self, curve: CostCurve | FixedCurve) -> None:
        super().__init__(WIDEST - 1)
        self.curve = curve
        self.draft_seconds = self.plain_seconds = 0.0
        # The trees that win the choice tend to be the overrated ones, so their record counts too.
        self.expected = self.promised = self.gained = 0.0  # in tokens beyond a step's first
        self.credit = Credit(1)  # in plain steps
        self.may_rest = True

    def budget(self, requests: int = 1) -> int:
        return (
            0 if self.resting else min(self.nodes, max(4, MOST_DRAFTED // _power_of_two(requests)))
        )

    def choose(self, prospects: Prospects, batching: Batching) -> Size:
        shares = batching.packs and not batching.lockstep
        options = _Shares(prospects, batching) if shares else _EqualWidths(prospects, batching)
        times = self.curve.times(options.rows)
        trust = min(1, (PRIOR_WEIGHT + self.gained) / (PRIOR_WEIGHT + self.promised))
        best = int(speedups(1 + trust * options.gains, times + self.draft_seconds, 1).argmax())
        self.plain_seconds, self.expected = times[0], options.expected[best]
        share = self.draft_seconds / (times[best] + self.draft_seconds)
        self.drafting_cost = share * (1 + trust * options.gains[best])
        return batching.size(options.budget(best), prospects.remaining, prospects.room)

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        if size.budget.any():
            self.promised = FADING * self.promised + self.expected
            self.gained = FADING * self.gained + gain - 1
        if verify is None:
            return
        if self.resting:
            self.resting -= 1
            return
        self.draft_seconds, self.drafting_share = draft, draft / (verify + draft or 1)
        # A drafter that takes real time must earn it, or it rests for longer and longer.
        if self.may_rest and draft > 0.05 * self.plain_seconds > 0:
            # If no draft was even verified, rest until the try has cost about a tenth.
            waste = 0 if size.budget.any() else int(10 * draft / self.plain_seconds)
            self.resting = self.credit.book(gain - (verify + draft) / self.plain_seconds, waste)


class TimedSize(AdaptiveSize):
    """Costs are the seconds that steps have taken."""

    curve: CostCurve

    def __init__(self, curve: CostCurve, met: set[tuple[int, int]] | None = None) -> None:
        """Where a size's first pass may compile kernels, `met` has the sizes that have had it."""
        super().__init__(curve)
        self.met = met
        curve.expect_change(0.3)
        self.resting = int(not curve.passes)  # Time one step without drafts, as the baseline.

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        if self.met is not None and size[:2] not in self.met:
            self.met.add(size[:2])
            verify = None
        if verify is not None:
            self.curve.record(size.rows, verify)
        super().record(size, gain, verify, draft)


class UntimedSize(AdaptiveSize):
    """Costs are fixed, for a model whose text could depend on the widths, and so on a clock."""

    def __init__(self, curve: FixedCurve, drafting: Callable[[], float]) -> None:
        """`drafting` gives the cost of the last draft, in plain passes of the target."""
        super().__init__(curve)
        self.drafting = drafting

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        cost = float(self.curve.times(np.array([size.rows]))[0])
        super().record(size, gain, cost, self.drafting())


class _Shares:
    """The options when all requests' nodes compete for the rows. The first has no nodes."""

    def __init__(self, prospects: Prospects, batching: Batching) -> None:
        live, chances = int(np.count_nonzero(prospects.remaining)), prospects.chances[:, 1:]
        weights = batching.weights(prospects.remaining)
        self.owners, columns = np.nonzero(chances)
        chances = chances[self.owners, columns]
        order = np.argsort(-chances * weights[self.owners], kind="stable")
        self.owners, chances, self.batch = self.owners[order], chances[order], len(weights)
        self.rows = _options(live, live + len(order), batching)
        self.nodes = np.minimum(self.rows - live, len(order)) * (np.arange(len(self.rows)) > 0)
        # The tokens beyond the first: by those weights, and for the mean request.
        self.gains = np.append(0, chances * weights[self.owners]).cumsum()[self.nodes]
        self.expected = np.append(0, chances).cumsum()[self.nodes] / live

    def budget(self, option: int) -> Integers:
        return np.bincount(self.owners[: self.nodes[option]], minlength=self.batch)


class _EqualWidths:
    """The options when every request has one width."""

    def __init__(self, prospects: Prospects, batching: Batching) -> None:
        live = prospects.remaining > 0
        self.usable = np.count_nonzero(prospects.chances[:, 1:], axis=1)
        self.widths = _options(1, 1 + int(self.usable.max()), batching)
        self.rows = self.widths * (live.sum() if batching.packs else len(live))
        order = np.argsort(-prospects.chances[live], kind="stable")
        chances = np.take_along_axis(prospects.chances[live], order, 1)
        if batching.lockstep:
            depths = np.take_along_axis(prospects.depths[live], order, 1)
            at_depth = chances[..., None] * (depths[..., None] == np.arange(depths.max() + 1))
            tokens = at_depth.cumsum(1).clip(max=1).prod(0).sum(1)
        else:
            tokens = batching.weights(prospects.remaining)[live] @ chances.cumsum(1)
        self.gains = self.expected = tokens.take(self.widths - 1, mode="clip") - 1

    def budget(self, option: int) -> Integers:
        return np.asarray(np.minimum(self.usable, self.widths[option] - 1))


def _options(fewest: int, most: int, batching: Batching) -> Integers:
    """Rising numbers of rows, from `fewest` to the first that is `most` or more."""
    between = KNOTS[(fewest < KNOTS) & (most > KNOTS)].tolist()
    options = [fewest, *between, most] if most > fewest else [fewest]
    if batching.captured:
        options = [options[0], *sorted({batching.bucket(rows, fewest) for rows in options[1:]})]
    return np.array(options)


def _power_of_two(number: int) -> int:
    return 1 << max(0, int(number) - 1).bit_length()
