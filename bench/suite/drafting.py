"""Drafting and planning."""

import itertools
import json
import timeit
from pathlib import Path

import numpy as np

import treespec

from ._comparison import _Comparison


def phrases(rng, size):
    """Random tokens made of repeated phrases, whose frequencies follow Zipf's law."""
    book = [rng.zipf(1.2, rng.integers(1, 9)) % 50_000 for _ in range(20_000)]
    return np.concatenate([book[index] for index in rng.zipf(1.1, size // 3) % len(book)])[:size]


class LongContext(_Comparison):
    """A step proposes 15 nodes and takes in one new token."""

    ours, baseline = "step(long)", "step(short)"
    against, at_most, params = "the same at 10,000 tokens", np.inf, (["100,000 tokens"],)

    def prepare(self, _):
        text = phrases(self.rng, 140_000)
        steps = [
            (treespec.Tree([root], [0]), treespec.Accepted([0], [token], 1))
            for root, token in itertools.pairwise(text[99_999:].tolist())
        ]

        def step(side):
            request, future = side
            request.propose(15)
            request.update(*next(future), None)

        def start(size):
            request = treespec.drafters.Merged().start(text[100_000 - size : 100_000])
            return request, iter(steps)

        return {"step": step, "long": start(100_000), "short": start(10_000)}

    def seconds(self, sides=(0, 1), rounds=9):
        # A fixed number of steps keeps both sides on the same text, and near their start lengths.
        times = [[self.timers[side].timeit(200) / 200 for side in sides] for _ in range(rounds)]
        return np.median(times, 0).tolist()


class Planning:
    def track_best_topology_of_127_nodes(self):
        case = json.loads((Path(__file__).parents[2] / "tests/vectors/sequoia.json").read_text())

        def search():
            return treespec.best_topology(case["rates"], nodes=127, max_depth=case["max_depth"])

        return 1e3 * min(timeit.repeat(search, number=1, repeat=9))

    track_best_topology_of_127_nodes.unit = "ms"
