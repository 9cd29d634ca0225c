"""The choice of width, on made-up costs and a made-up clock."""

import numpy as np
import pytest

from tests.speculation.chains import Chains, decode, running
from treespec import Speculator
from treespec.planning._account import Account
from treespec.planning._curve import KNOTS, CostCurve
from treespec.speculation import _planner, _speculator
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import Sizing
from treespec.speculation._tree_source import TreeSource

COSTS = {
    "free rows": lambda rows: 1.0,
    "a slope": lambda rows: 1 + 0.08 * (rows - 1),
    "a cliff": lambda rows: 1 if rows == 1 else 2 + 0.04 * rows,
}


def table(cost):
    return {width: cost(width) for width in (1, 2, 64)}


@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
@pytest.mark.parametrize("truth", [0.05, 0.3, 0.7, 0.95])
@pytest.mark.parametrize("stated", ["the truth", 0.5])
@pytest.mark.parametrize("costs", ["given", "measured"])
def test_the_width_comes_close_to_the_best_fixed_one(clock, cost, truth, stated, costs):
    drafter = Chains(truth if stated == "the truth" else stated)
    spec = running(drafter, costs=table(cost) if costs == "given" else None)
    best = max((1 - truth**width) / (1 - truth) / cost(width) for width in range(1, 65))
    assert decode(spec, clock, cost, truth, 400)[0] > 0.9 * best


def test_unpredictable_text_falls_to_one_row(clock):
    assert decode(running(Chains(0.9)), clock, COSTS["a cliff"], 0.3, 400)[1].count(1) > 380


def test_it_follows_a_change_between_free_rows_and_dear_ones(clock):
    spec, dear = running(Chains(0.7)), lambda rows: float(rows)
    for cost in COSTS["free rows"], dear, COSTS["free rows"], dear:
        decode(spec, clock, cost, 0.7, 8 if cost is dear else 120)
        speedup, widths = decode(spec, clock, cost, 0.7, 300)
        assert widths.count(1) > 280 if cost is dear else np.median(widths) >= 8
        assert speedup > (0.98 if cost is dear else 3.2)


def test_measured_costs_serve_another_speculator_that_reads_no_clock(clock, monkeypatch):
    cost, spec = COSTS["a slope"], running(Chains(0.7))
    assert spec.costs is None
    speedup, widths = decode(spec, clock, cost, 0.7, 300)
    usual = int(np.median(widths))
    assert spec.costs[usual] / spec.costs[1] == pytest.approx(cost(usual), rel=0.25)
    for module in _planner, _speculator:
        monkeypatch.setattr(module, "perf_counter", None)
    other = running(Chains(0.7), costs=spec.costs)
    assert decode(other, clock, cost, 0.7, 100)[0] > 0.95 * speedup


def test_a_first_pass_that_compiles_is_not_taken_for_the_cost_of_its_width(clock):
    met = set()

    def compiling(width):
        is_new = width not in met
        met.add(width)
        return 500 * is_new + float(width)

    widths = decode(running(Chains(0.6), widths=[1, 4, 16]), clock, compiling, 0.6, 100)[1]
    assert widths[-80:].count(1) > 70


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"widths": [5, 20]}, {5, 20}),
        ({"widths": np.array([1, 100])}, {1, 100}),
        ({"nodes": 6}, {7}),
        ({"nodes": 6, "widths": [4, 8, 16]}, {8}),
        ({"nodes": 0}, {1}),
    ],
)
def test_only_the_allowed_widths_occur(clock, options, expected):
    drafter, widths = Chains(0.5), []
    spec = running(drafter, **options)
    for drafter.states in 0.01, 0.97:
        widths += decode(spec, clock, lambda rows: 1 + rows / 50, drafter.states, 60)[1]
    assert set(widths) == expected


class Geometric(TreeSource):
    def __init__(self, chances):
        super().__init__(len(chances), Account())
        self.trees = Trees.roots(len(chances), 64)
        self.trees.parents[:, 1:] -= 1
        self.trees.logprobs[:] = np.log(chances)[:, None]

    def propose(self, nodes, price):
        return self.trees


def planned(chances, remaining, row_cost, *, lockstep=False, **options):
    """Returns a step's width, its rows and each request's nodes, for requests that draft chains."""
    state, curve = np.zeros((4, len(chances)), np.int64), CostCurve(KNOTS, 1 + row_cost * KNOTS)
    sizing = Sizing(len(chances), curve, packs=True, closed=True, **options)
    state[3], sizing.lockstep = remaining, lockstep
    tree, _, rows = Speculator._for_loop(state, None, [Geometric(chances)], sizing)._plan(64)
    return tree.width, rows, (tree.sizes - 1).tolist()


def test_rows_go_to_the_requests_that_gain_from_them():
    _, rows, (sure, middling, hopeless, finished) = planned(
        [0.95, 0.6, 0.02, 0.95], [100, 100, 100, 0], 0.02
    )
    assert sure > 3 * middling > 0
    assert (hopeless, finished) == (0, 0)
    assert rows == 3 + sure + middling


def test_the_request_that_is_furthest_behind_gets_more_rows():
    behind, ahead = planned([0.8, 0.8], [100, 50], 0.05)[2]
    assert behind > 2 * ahead


def test_in_lockstep_one_hopeless_request_makes_all_drafts_useless():
    assert planned([0.9, 0.9], [99, 99], 0.05, lockstep=True)[0] > 3
    assert planned([0.9, 0.02], [99, 99], 0.05, lockstep=True)[0] == 1


def test_a_large_batch_can_take_a_few_more_rows():
    _, rows, nodes = planned([0.95] * 4 + [0.01] * 96, [99] * 100, 0.02)
    assert 100 < rows < 200
    assert min(nodes[:4]) > 5


def test_graphs_need_few_sizes(rng):
    plans = [
        planned(rng.random(4) ** 0.3, rng.integers(1, 100, 4), slope, captured=True)
        for slope in np.geomspace(0.001, 1, 40)
    ]
    assert 2 < len({plan[:2] for plan in plans}) <= 6
    assert all(4 + sum(nodes) <= rows for _, rows, nodes in plans)
