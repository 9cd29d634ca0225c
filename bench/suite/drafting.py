"""Drafting and planning."""

import itertools
import json
import timeit
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import treespec

from ._comparison import _Benchmark, _Comparison, samples


def phrases(rng, size):
    """Random tokens made of repeated phrases, whose frequencies follow Zipf's law."""
    book = [rng.zipf(1.2, rng.integers(1, 9)) % 50_000 for _ in range(20_000)]
    return np.concatenate([book[index] for index in rng.zipf(1.1, size // 3) % len(book)])[:size]


class LongContext(_Comparison):
    """A step proposes 15 nodes and takes in one new token."""

    ours, baseline = "step(long)", "step(short)"
    against, at_most, params = "the same at 10,000 tokens", np.inf, (["100,000 tokens"],)
    summary = staticmethod(np.median)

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

    def times(self, sides):
        # A fixed number of steps keeps both sides on the same text, and near their start lengths.
        return [[self.timers[side].timeit(200) / 200 for side in sides] for _ in range(9)]


class _Text:
    """A text of repeated phrases, and a made-up model whose logits favour its true next token."""

    VOCABULARY, NODES = 64, 15

    def __init__(self, rng):
        self.tokens = phrases(rng, 4000) % self.VOCABULARY
        self.noise = rng.standard_normal((1 + self.NODES, self.VOCABULARY), np.float32)
        self.prompt = self.tokens[:500].tolist()

    def logits(self, depths, past):
        truth = self.tokens[np.asarray(past)[..., None] + depths + 1]
        return self.noise + 6 * np.eye(self.VOCABULARY, dtype=np.float32)[truth]


def bare_steps(text, steps):
    """Seconds a step of `propose`, `Tree`, `accept_greedy` and `update`, without the model."""
    request, past, spent = treespec.drafters.Merged().start(text.prompt), len(text.prompt) - 1, 0
    for _ in range(steps):
        began = perf_counter()
        draft = request.propose(text.NODES)
        tree = treespec.Tree(draft.tokens, draft.parents)
        spent += perf_counter() - began
        logits = text.logits(np.resize(tree.depths, 1 + text.NODES), past)[: tree.width]
        began = perf_counter()
        accepted = treespec.accept_greedy(tree, logits)
        request.update(tree, accepted, logits)
        spent += perf_counter() - began
        past += int(accepted.counts)
    return spent / steps


def speculator_steps(text, steps, batch, new):
    """Seconds a step and request of `propose` and `accept`, without the model."""
    spec, spent = new(batch), 0
    for _ in range(batch):
        spec.add(text.prompt)
    for _ in range(steps):
        began = perf_counter()
        tree, past = spec.propose()
        spent += perf_counter() - began
        depths = np.pad(tree.depths, ((0, 0), (0, 1 + text.NODES - tree.width)))
        logits = text.logits(depths, past)[:, : tree.width]
        began = perf_counter()
        spec.accept(logits)
        spent += perf_counter() - began
    return spent / steps / batch


class SpeculatorStep(_Comparison):
    """A request's share of a step, with 64 logits a row."""

    against, at_most = "a bare step of 15 nodes from Python", 1
    params, param_names = ([1, 64], ["15 nodes", "sized"]), ("batch", "size")

    def prepare(self, batch, size):
        options = {"nodes": 15} if size == "15 nodes" else {"costs": {1: 1.0, 16: 1.5}}
        text = _Text(np.random.default_rng(0))
        self.sides = (
            partial(speculator_steps, text, 300, batch, partial(treespec.Speculator, **options)),
            partial(bare_steps, text, 300),
        )
        return {}

    def times(self, sides):
        return [[self.sides[side]() for side in sides] for _ in range(5)]


class BareStep(_Benchmark):
    def track_15_nodes(self):
        return samples([bare_steps(_Text(np.random.default_rng(0)), 300) for _ in range(9)])

    track_15_nodes.unit = "seconds"


class Planning(_Benchmark):
    def track_best_topology_of_127_nodes(self):
        case = json.loads((Path(__file__).parents[2] / "tests/vectors/sequoia.json").read_text())

        def search():
            return treespec.best_topology(case["rates"], nodes=127, max_depth=case["max_depth"])

        return samples(timeit.repeat(search, number=1, repeat=9))

    track_best_topology_of_127_nodes.unit = "seconds"
