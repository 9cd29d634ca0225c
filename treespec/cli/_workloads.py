"""Made-up inputs for every kernel, which give the same results on the host and on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import treespec as ts
from treespec import formats

Put = Callable[[np.ndarray], Any]  # copies an array to where the calls should run


def every_call(put: Put, vocabulary: int) -> dict[str, Callable[[], Any]]:
    """Returns named calls of the core, which together launch every kernel."""
    rng = np.random.default_rng(0)
    batch, width = 3, 41

    def integers(high: int, *shape: int) -> Any:
        return put(rng.integers(0, high, shape))

    def logprobs(*shape: int) -> Any:
        return put(-rng.integers(0, 40, shape).astype(np.float32) / 8)

    def compacted(compact: Any, shape: tuple[int, ...], layers: int, *where: Any) -> Any:
        cache = put(np.arange(layers * np.prod(shape), dtype=np.float32).reshape(layers, *shape))
        compact([cache[layer] for layer in range(layers)], accepted, *where)
        return cache

    def speculated() -> ts.Tree:
        """The second tree holds the greatest logits of the first pass."""
        speculator = ts.Speculator(nodes=4, like=past)
        speculator.add([0, 1, 2, 0, 1, 2])
        speculator.propose()
        speculator.accept(logits[:1, :5])
        return speculator.propose().tree

    beams, many_beams, past = integers(3, batch, 8, 5), integers(4, 2, 70, 3), integers(30, batch)
    tree, beam_rows = ts.pack_beams(beams, past)
    scores = rng.standard_normal((batch, width, vocabulary), np.float32)
    scores[..., :3] += np.log(vocabulary)
    logits, halves = put(scores), put(scores.astype(np.float16))
    draft = put(np.tile((np.arange(vocabulary) < 4) / np.float32(4), (batch, width, 1)))
    target, padding = integers(3, batch, width), integers(2, batch, 30)
    accepted, slots = (
        ts.accept(tree, target),
        put(rng.permutation(batch * width).reshape(batch, -1)),
    )
    candidates, table_scores = integers(99, batch, 4, 5), logprobs(batch, 4, 5)
    row_scores, topology = logprobs(batch, width), ts.TreeShape([2, 3, 2]).topology()
    long_tree = ts.Tree(integers(9, 1100), put(np.arange(1100) // 3))
    long_scores = logprobs(1100)
    wide_tree, wide_logits = ts.Tree.empty(1, batch=16, like=past), logits[0, :16, None]
    sglang = [put(np.array(each)) for each in ([3, 1, 0, 0], [-1, 0, 1], [0, 1, 2])]
    sampling: dict[str, Any] = {"seed": past, "position": past, "top_k": 50, "top_p": 0.95}
    total = batch * width * (30 + width)
    return {
        "Tree": lambda: ts.Tree(tree.tokens, tree.parents),
        "Accepted": lambda: ts.Accepted(accepted.rows, accepted.tokens, 1),
        "prefix_tree": lambda: (ts.prefix_tree(beams), ts.prefix_tree(many_beams)),
        "pack_beams": lambda: (ts.pack_beams(beams, past), ts.pack_beams(many_beams, 7, width=50)),
        "unpack": lambda: ts.unpack(row_scores, beam_rows),
        "Topology.fill": lambda: topology.fill(candidates, past),
        "Tree.stack": lambda: ts.Tree.stack([tree[2], long_tree, tree[0]]),
        "best_first": lambda: (
            ts.best_first(candidates, table_scores, past, nodes=40, budget=past),
            ts.best_first(candidates[0], table_scores[0], 7, nodes=1100, budget=50),
        ),
        "prune": lambda: (
            ts.prune(tree, row_scores, nodes=30, budget=past),
            ts.prune(long_tree, long_scores, nodes=30),
        ),
        "paged_slots": lambda: ts.paged_slots(tree, past, slots, page_size=2),
        "position_ids": lambda: ts.position_ids(tree, past),
        "bit_mask": lambda: ts.bit_mask(tree),
        "attention_mask": lambda: ts.attention_mask(
            tree, past, length=75, dtype="float16", padding_mask=padding, window=9
        ),
        "accept": lambda: ts.accept(tree, target),
        "accept_greedy": lambda: (
            ts.accept_greedy(tree, halves),
            ts.accept_greedy(wide_tree, wide_logits),
        ),
        "accept_sampled": lambda: (
            ts.accept_sampled(tree[0], logits[0], seed=1, position=2, top_p=0.95),
            ts.accept_sampled(tree[1], halves[1], seed=1, position=2, top_k=50),
            ts.accept_sampled(tree, logits[..., :2000], **sampling),
        ),
        "accept_rejection": lambda: ts.accept_rejection(
            tree, logits, draft, replacement=True, **sampling
        ),
        "truncate": lambda: ts.truncate(accepted, end_tokens=[2], limit=past),
        "gather_path": lambda: ts.gather_path(logits[..., :24], accepted),
        "compact_kv": lambda: compacted(ts.compact_kv, (batch, 2, 75, 8), 4, past),
        "compact_paged_kv": lambda: compacted(ts.compact_paged_kv, (batch * width, 2), 185, slots),
        "to_sglang": lambda: formats.to_sglang(tree, past, total=total),
        "to_sglang_accept": lambda: formats.to_sglang_accept(accepted),
        "from_sglang": lambda: formats.from_sglang(*sglang, topk=2),
        "to_flashinfer": lambda: formats.to_flashinfer(tree, past, total=total),
        "to_trtllm": lambda: formats.to_trtllm(tree),
        "Speculator": speculated,
    }


def timed_calls(put: Put, vocabulary: int) -> dict[str, Callable[[], Any]]:
    """Returns the calls to time, by name. Each has run once, and writes to that run's result.

    But for the beams, they are for one request of 32 rows with float16 logits, and 32 layers.
    """
    rng, rows = np.random.default_rng(0), np.arange(32)[None]
    tree, past = ts.Tree(put(rows), put((rows - 1).clip(0) // 2)), put(np.array([90]))
    scores = 2.5 * rng.standard_normal((1, 32, vocabulary), np.float32)
    scores[0, [0, 1, 3], [1, 3, 7]] = 16  # Most of the probability is on a path of four rows.
    logits, beams = put(scores.astype(np.float16)), put(rng.integers(0, 3, (64, 16, 5)))
    table, logprobs = put(rng.integers(0, 999, (1, 6, 10))), put(-np.sort(rng.random((1, 6, 10))))
    cache = [put(np.zeros((1, 8, 128, 128), np.float16)) for _ in range(64)]
    accepted, packed = ts.accept_greedy(tree, logits), ts.pack_beams(beams, 0)

    def bound(function: Any, *arguments: Any, **options: Any) -> Callable[[], Any]:
        return partial(function, *arguments, **options, out=function(*arguments, **options))

    def in_turn(*calls: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [each() for each in calls]

    greedy = bound(ts.accept_greedy, tree, logits)
    (compact := partial(ts.compact_kv, cache, accepted, past))()
    sampling = {"seed": past, "position": past}
    return {
        "`prefix_tree`, 64x16x5": bound(ts.prefix_tree, beams),
        "`pack_beams` and `attention_mask`, 64x16x5": in_turn(
            partial(ts.pack_beams, beams, 0, out=packed), bound(ts.attention_mask, packed.tree)
        ),
        "`best_first`": bound(ts.best_first, table, logprobs, past, nodes=31),
        "`prune`": bound(ts.prune, tree, put(-rng.random((1, 32), np.float32)), nodes=15),
        "`accept_greedy`": greedy,
        "`accept_sampled`": bound(ts.accept_sampled, tree, logits, **sampling),
        "`accept_sampled`, top-p": bound(ts.accept_sampled, tree, logits, top_p=0.95, **sampling),
        "`compact_kv`": compact,
        "a step: positions, mask, `accept_greedy`, `compact_kv`": in_turn(
            bound(ts.position_ids, tree, past),
            bound(ts.attention_mask, tree, past, length=1024),
            greedy,
            compact,
        ),
    }


def large_mask(put: Put, context: int) -> tuple[Callable[[], Any], Any]:
    """Returns a call that writes a float16 mask for 64 trees of 64 rows, and the mask."""
    parents = put(np.random.default_rng(0).integers(0, np.arange(64).clip(1), (64, 64)))
    write = partial(ts.attention_mask, ts.Tree(parents, parents), context - 64)
    mask = write(dtype="float16")
    return partial(write, out=mask), mask


class CoreStep:
    """One decoding step, from beams to a compacted KV cache.

    Its buffers never move, so a CUDA graph can capture it.
    """

    def __init__(self, put: Put, batch: int, vocabulary: int, layers: int) -> None:
        self.put, self.batch, self.vocabulary = put, batch, vocabulary
        self.beams, self.past, self.logits = map(put, self.inputs(seed=0))
        rng = np.random.default_rng(0)
        self.cache = [put(rng.random((batch, 2, 64, 16), np.float32)) for _ in range(2 * layers)]
        self.packed = ts.pack_beams(self.beams, 0)
        self.positions = ts.position_ids(self.packed.tree)
        self.mask = ts.attention_mask(self.packed.tree, length=64, dtype="float16")
        self.accepted = ts.Accepted.empty(self.packed.tree.width, batch=batch, like=self.beams)

    def inputs(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        logits = rng.random((self.batch, 13, self.vocabulary), np.float32)
        logits[..., :2] += 1
        return rng.integers(0, 2, (self.batch, 4, 3)), rng.integers(0, 50, self.batch), logits

    def refill(self, seed: int) -> None:
        for buffer, values in zip(
            (self.beams, self.past, self.logits), self.inputs(seed), strict=True
        ):
            buffer[...] = self.put(values)

    def run(self) -> None:
        tree = ts.pack_beams(self.beams, self.past, out=self.packed).tree
        ts.position_ids(tree, self.past, out=self.positions)
        ts.attention_mask(tree, self.past, length=64, out=self.mask)
        ts.accept_greedy(tree, self.logits, out=self.accepted)
        ts.compact_kv(self.cache, self.accepted, self.past)

    def results(self) -> tuple[Any, ...]:
        return self.packed, self.positions, self.mask, self.accepted, *self.cache


def arrays_in(result: Any) -> list[Any]:
    if isinstance(result, ts.Tree):
        return [result.tokens, result.parents, result.depths, result.sizes]
    if isinstance(result, ts.Accepted):
        return [result.rows, result.tokens, result.counts]
    if isinstance(result, tuple):
        return [array for part in result for array in arrays_in(part)]
    return [result]


def same(expected: Any, found: Any, download: Callable[[Any], np.ndarray]) -> bool:
    pairs = zip(arrays_in(expected), map(download, arrays_in(found)), strict=True)
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)
