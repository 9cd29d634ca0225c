"""Which sources draft, on a made-up clock. A plain step takes a time of 1."""

import numpy as np
import pytest

from tests.speculation.chains import Chains, decode, running
from treespec import Speculator
from treespec.drafters import Merged
from treespec.planning._account import Account
from treespec.planning._curve import MeasuredCurve
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import Sizing
from treespec.speculation._tree_source import TreeSource


def slope(rows):
    return 1 + 0.05 * (rows - 1)


def best_speedup(truth, time):
    return max((1 - truth**width) / (1 - truth) / (slope(width) + time) for width in range(1, 65))


@pytest.mark.parametrize(
    ("truth", "stated", "time"),
    [(0.01, 0.01, 0.05), (0.01, 0.5, 0.3), (0.2, 0.2, 0.3), (0.2, 0.2, 1), (0.3, 0.9, 1)],
)
def test_a_source_that_does_not_pay_costs_under_two_percent(clock, truth, stated, time):
    assert best_speedup(truth, time) < 1
    assert decode(running(Chains(stated, clock, time)), clock, slope, truth, 2000)[0] > 0.98


@pytest.mark.parametrize(
    ("truth", "stated", "time"), [(0.4, 0.4, 0.2), (0.6, 0.3, 0.3), (0.7, 0.7, 1), (0.9, 0.9, 3)]
)
def test_a_source_that_pays_is_hardly_ever_rested(clock, truth, stated, time):
    speedup, _ = decode(running(Chains(stated, clock, time)), clock, slope, truth, 600)
    assert speedup > 0.95 * best_speedup(truth, time) > 1


def test_no_run_of_bad_luck_silences_a_dear_source_that_pays(clock):
    for seed in range(100):
        clock.rng, clock.work = np.random.default_rng(seed), 0
        speedup, _ = decode(running(Chains(0.9, clock, 3)), clock, slope, 0.9, 600)
        assert speedup > 0.95 * best_speedup(0.9, 3)


def test_a_rested_source_comes_back_when_it_pays_again(clock):
    spec = running(drafter := Chains(0.05, clock, 0.3))
    decode(spec, clock, slope, 0.05, 1000)
    assert drafter.drafts < 60
    drafter.states = 0.8
    assert decode(spec, clock, slope, 0.8, 300)[0] > 0.7 * best_speedup(0.8, 0.3)


def test_slow_first_drafts_and_a_stall_are_not_held_against_a_source(clock):
    spec = running(drafter := Chains(0.8, clock, 200))
    for drafter.time, steps in (200, 4), (0.3, 50), (200, 1), (0.3, 50):
        widths = decode(spec, clock, slope, 0.8, steps)[1]
    assert 1 not in widths


class Head(TreeSource):
    """It knows the text's next two tokens, and takes half of a plain step."""

    def __init__(self, text, state, clock):
        super().__init__(1, Account())
        self.text, self.state, self.clock, self.places = text, state, clock, []

    def propose(self, nodes, price):
        self.clock.spend(0.5)
        self.places.append(at := int(self.state[1, 0]))
        logprobs = np.full((1, 3), -0.01, np.float32)
        return Trees(np.array([self.text[at : at + 3]]), np.array([[0, 0, 1]]), logprobs)


def test_a_head_rests_while_the_lookup_copies_and_drafts_as_soon_as_it_is_unsure(clock, rng):
    parts = [rng.integers(0, 10**6, 300).tolist() for _ in range(5)]
    text, state = (
        [token for part in parts for token in part * 12],
        np.array([[0], [0], [0], [99999]]),
    )
    state[0], head = text[0], Head(text, state, clock)
    spec = Speculator._for_loop(state, Merged(), [head], Sizing(1, MeasuredCurve()))
    spec._start(0, text[:1], [], (), None, None)
    places = []
    while (at := int(state[1, 0])) < 4 * 3600:
        tree, _, rows = spec._plan(64)
        began, count = clock.now, 1
        clock.spend(slope(rows))
        while spec._follow(0, text[at + 1 : at + 2 + count]):
            count += 1
        spec._follow(0, text[at + 1 : at + 1 + count])
        spec._learn(spec._paths, None, np.zeros((tree.width, 1)) * np.nan)
        spec._settle(clock.now - began)
        places.append(at)
    drafted, is_copy = np.isin(places, head.places), np.array(places) % 3600 > 330
    assert drafted[np.array(places) % 3600 < 300].mean() > 0.95
    assert drafted[is_copy].mean() < 0.15


def test_with_fixed_nodes_every_source_drafts(clock):
    drafter = Chains(0.01, clock, 5)
    decode(running(drafter, nodes=3), clock, slope, 0.01, 50)
    assert drafter.drafts == 50
