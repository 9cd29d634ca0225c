"""How many rows a step has, how the requests share them, and whether to draft at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.decode._protocols import Integers
from treespec.planning._costs import speedups
from treespec.planning._roofline import Roofline
from treespec.planning._timing import KNOTS, CostCurve

MAX_TREE_WIDTH = 64  # the most rows in one request's tree, unless the caller fixes the size
# Under CUDA graphs, a step with drafts is rounded up to this many rows. Fewer would save a GPU no
# time, and each further shape costs a capture.
MIN_CAPTURED_ROWS = 16
# The most nodes to draft in a step, over all requests. No device verifies more at no extra cost.
MAX_STEP_NODES = 1024
LONGEST_REST = 64  # in steps
PRIOR_WEIGHT = 6.0  # how many tokens of evidence the drafter's own estimate counts for
DECAY = 0.9  # applied at each drafted step to the totals of expected and accepted tokens

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Prospects:
    """The candidates of a step, as far as choosing its size needs them."""

    chances: Floats  # [B, M]: the probability that each row is accepted; 0 for an unusable row
    depths: Integers  # [B, M]
    remaining: Integers  # [B]: 0 for a finished request
    room: int  # the widest tree that the model can take


class Size(NamedTuple):
    width: int
    rows: int
    budget: Integers  # each request's nodes


@dataclass(frozen=True)
class Batching:
    """The constraints on a step's size."""

    packs: bool  # A request takes only its own rows, and a finished one none.
    lockstep: bool  # A depth counts only if every request reaches it.
    captured: bool  # Each shape needs its own CUDA graph, so there must be few shapes.
    closed: bool = True  # The caller waits for all requests, so the slowest matters most.

    def size(self, budget: Integers, remaining: Integers, room: int, width: int = 0) -> Size:
        """Returns the smallest allowed size that holds `budget` nodes for each request.

        Under CUDA graphs, a nonzero `width` fixes the width.
        """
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
        """Returns how much each request's progress counts, as weights that sum to 1."""
        weights = (remaining / remaining.max()) ** 2.0 if self.closed else 1.0 * (remaining > 0)
        return np.asarray(weights / weights.sum())

    def bucket(self, rows: int, live: int) -> int:
        return _power_of_two(max(rows, MIN_CAPTURED_ROWS) if rows > live else rows)

    def captured_width(self, rows: int, batch: int) -> int:
        """Returns the width of a packed step under CUDA graphs.

        It depends only on `rows` and `batch`, to keep the graphs few. It lets one request take
        about four times an even share of the rows.
        """
        return min(MAX_TREE_WIDTH, rows, max(MIN_CAPTURED_ROWS, _power_of_two(4 * rows // batch)))


class Credit:
    """A running balance of what drafting has gained, minus what it has cost.

    When the balance falls below 0, drafting rests: it is skipped for some steps. Each rest is twice
    as long as the last, up to `longest`, until drafting pays again.
    """

    def __init__(self, balance: float, longest: int = LONGEST_REST) -> None:
        self.balance, self.longest, self._next_rest = balance, longest, 2

    def book(self, amount: float, wasted_steps: int = 0) -> int:
        """Adds `amount` to the balance, and returns how many steps to rest for.

        `wasted_steps` asks for a longer rest. It is capped, so that one slow step on a busy machine
        cannot cause a long rest.
        """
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
        self.resting = 0  # steps still to take without drafts, because drafting has not paid
        self.drafting_cost = 0.0  # a step's drafting time, expressed in tokens
        self.drafting_share = 0.0  # drafting's share of the last step's time

    def budget(self, requests: int = 1) -> int:
        """Returns how many nodes to ask the drafter for, for each request."""
        return self.nodes

    def choose(self, prospects: Prospects, batching: Batching) -> Size:
        usable = np.count_nonzero(prospects.chances[:, 1:], axis=1)
        return batching.size(
            np.minimum(usable, self.nodes), prospects.remaining, prospects.room, 1 + self.nodes
        )

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        """Learns from a finished step.

        `gain` is the mean number of tokens that a request got. `verify` and `draft` are seconds,
        and `verify` is None if the step's time was not typical.
        """


class AdaptiveSize(FixedSize):
    """Chooses for each step the size with the most expected tokens for its cost."""

    def __init__(self, curve: CostCurve | Roofline) -> None:
        super().__init__(MAX_TREE_WIDTH - 1)
        self.curve = curve
        self.draft_seconds = self.plain_seconds = 0.0
        # The chosen trees tend to be those whose chances were overestimated. So `choose` scales its
        # estimates by the ratio of the tokens `gained` to those `promised` in recent steps.
        self.expected = self.promised = self.gained = 0.0  # tokens beyond a step's first
        self.credit = Credit(1)  # in units of one step without drafts
        self.may_rest = True

    def budget(self, requests: int = 1) -> int:
        return (
            0
            if self.resting
            else min(self.nodes, max(4, MAX_STEP_NODES // _power_of_two(requests)))
        )

    def choose(self, prospects: Prospects, batching: Batching) -> Size:
        shares = batching.packs and not batching.lockstep
        options = (
            _SharedRowOptions(prospects, batching)
            if shares
            else _EqualWidthOptions(prospects, batching)
        )
        times = self.curve.times(options.rows)
        trust = min(1, (PRIOR_WEIGHT + self.gained) / (PRIOR_WEIGHT + self.promised))
        best = int(speedups(1 + trust * options.gains, times + self.draft_seconds, 1).argmax())
        self.plain_seconds, self.expected = times[0], options.expected[best]
        share = self.draft_seconds / (times[best] + self.draft_seconds)
        self.drafting_cost = share * (1 + trust * options.gains[best])
        return batching.size(options.budget(best), prospects.remaining, prospects.room)

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        if size.budget.any():
            self.promised = DECAY * self.promised + self.expected
            self.gained = DECAY * self.gained + gain - 1
        if verify is None:
            return
        if self.resting:
            self.resting -= 1
            return
        self.draft_seconds, self.drafting_share = draft, draft / (verify + draft or 1)
        # A drafter that takes over 5% of a plain step's time must pay for it in tokens, or rest.
        if self.may_rest and draft > 0.05 * self.plain_seconds > 0:
            # If no draft was worth verifying, rest long enough that the wasted drafting is about a
            # tenth of the time.
            waste = 0 if size.budget.any() else int(10 * draft / self.plain_seconds)
            self.resting = self.credit.book(gain - (verify + draft) / self.plain_seconds, waste)


class TimedSize(AdaptiveSize):
    """An adaptive size whose costs are the measured seconds of earlier steps."""

    curve: CostCurve

    def __init__(self, curve: CostCurve, met: set[tuple[int, int]] | None = None) -> None:
        """Pass `met` if the first pass of a size may compile kernels, and so must not be timed.

        It holds the ``(width, rows)`` sizes that have already run.
        """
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
    """An adaptive size with fixed costs, for a model whose rounding depends on a pass's width.

    With measured costs, such a model's text could differ from one run to the next.
    """

    curve: Roofline

    def __init__(self, curve: Roofline, drafting: Callable[[], float]) -> None:
        """`drafting` gives the cost of the last draft, in the units of `Roofline.cost`."""
        super().__init__(curve)
        self.drafting = drafting

    def record(self, size: Size, gain: float, verify: float | None, draft: float) -> None:
        one_row, cost = self.curve.cost([1, size.rows]).tolist()
        super().record(size, gain, cost / one_row, self.drafting() / one_row)


class _SharedRowOptions:
    """The sizes to choose from when all requests' nodes compete for the rows.

    The first option has no nodes.
    """

    def __init__(self, prospects: Prospects, batching: Batching) -> None:
        live, chances = int(np.count_nonzero(prospects.remaining)), prospects.chances[:, 1:]
        weights = batching.weights(prospects.remaining)
        self.owners, columns = np.nonzero(chances)
        chances = chances[self.owners, columns]
        order = np.argsort(-chances * weights[self.owners], kind="stable")
        self.owners, chances, self.batch = self.owners[order], chances[order], len(weights)
        self.rows = _options(live, live + len(order), batching)
        self.nodes = np.minimum(self.rows - live, len(order)) * (np.arange(len(self.rows)) > 0)
        # Each option's expected tokens beyond the first: `gains` weights the requests by `weights`,
        # and `expected` is their plain mean.
        self.gains = np.append(0, chances * weights[self.owners]).cumsum()[self.nodes]
        self.expected = np.append(0, chances).cumsum()[self.nodes] / live

    def budget(self, option: int) -> Integers:
        return np.bincount(self.owners[: self.nodes[option]], minlength=self.batch)


class _EqualWidthOptions:
    """The sizes to choose from when all requests get the same width."""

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
    """Returns the numbers of rows to consider, in rising order, from `fewest` to at least
    `most`.
    """
    between = KNOTS[(fewest < KNOTS) & (most > KNOTS)].tolist()
    options = [fewest, *between, most] if most > fewest else [fewest]
    if batching.captured:
        options = [options[0], *sorted({batching.bucket(rows, fewest) for rows in options[1:]})]
    return np.array(options)


def _power_of_two(number: int) -> int:
    return 1 << max(0, int(number) - 1).bit_length()
