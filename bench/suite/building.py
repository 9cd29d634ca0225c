"""From candidates to trees."""

import numpy as np

import treespec

from . import _baselines
from ._comparison import _Comparison, tensor, torch

BEAM_SIZES = (["1x16x5", "64x16x5", "64x64x5"],)


def searched_beams(rng, batch, count, length):
    """Random beams like those of a beam search, whose steps extend the better beams more often."""
    beams = np.zeros((batch, count, length), np.int64)
    for depth in range(length):
        parents = np.minimum(rng.geometric(3 / count, (batch, count, 1)) - 1, count - 1)
        beams = np.take_along_axis(beams, parents, 1)
        beams[..., depth] = rng.integers(0, 32_000, (batch, count))
    return beams


class PrefixTree(_Comparison):
    ours, baseline = "prefix_tree(beams, out=out)", "pairwise(beams)"
    against, at_least, params = "ReDrafter's pairwise torch code", 30, BEAM_SIZES
    baseline_needs_torch = True

    def prepare(self, size):
        beams = tensor(searched_beams(self.rng, *map(int, size.split("x"))))
        out = treespec.prefix_tree(beams)
        assert not torch or torch.equal(out, _baselines.pairwise_prefix_tree(beams))
        packed = treespec.pack_beams(beams, 0, width="fit")
        mask = treespec.attention_mask(packed.tree)
        return {"pairwise": _baselines.pairwise_prefix_tree, **locals()}


class PackAndMask(PrefixTree):
    ours, at_least = "attention_mask(pack_beams(beams, 0, out=packed).tree, out=mask)", 15


def top_k_logprobs(rng, lines):
    return np.log(-np.sort(-rng.dirichlet([0.3] * 11, lines))[:, :10] + 1e-9).astype(np.float32)


class BestFirst(_Comparison):
    ours = "best_first(candidates, logprobs, 0, nodes=60, out=out)"
    baseline = "heap_best_first(candidates, logprobs, 0, 60)"
    against, at_least, params = "heapq", 30, (["60 nodes from 6x10"],)

    def prepare(self, _):
        candidates, logprobs = self.rng.integers(0, 32_000, (6, 10)), top_k_logprobs(self.rng, 6)
        out = treespec.best_first(candidates, logprobs, 0, nodes=60)
        expected = _baselines.heap_best_first(candidates, logprobs, 0, 60)
        assert (out.tokens.tolist(), out.parents.tolist()) == expected
        return {"heap_best_first": _baselines.heap_best_first, **locals()}


class Prune(_Comparison):
    """EAGLE-2's tree: ten candidates, then five depths that each expand the ten best rows."""

    ours = "prune(tree, logprobs, nodes=60, out=out)"
    baseline = "topk_prune(tokens, parents, depths, logprobs, 6, 60)"
    against, at_least, params = "torch topk", 30, (["60 nodes from 511 rows"],)
    baseline_needs_torch = True

    def prepare(self, _):
        parent_rows, row_logprobs, scores, best = [0], [0.0], [0.0], [0]
        for _ in range(6):
            first = len(parent_rows)
            for parent, line in zip(best, top_k_logprobs(self.rng, len(best)), strict=True):
                parent_rows, row_logprobs, scores = (
                    parent_rows + [parent] * 10,
                    [*row_logprobs, *line],
                    [*scores, *scores[parent] + line],
                )
            best = sorted(range(first, len(parent_rows)), key=scores.__getitem__)[-10:]
        tree, logprobs = (
            treespec.Tree(tensor(np.arange(511)), parent_rows),
            tensor(np.float32(row_logprobs)),
        )
        tokens, parents, depths = tree.tokens, tree.parents, tree.depths
        out = treespec.prune(tree, logprobs, nodes=60)
        if torch:
            expected = _baselines.topk_prune(tokens, parents, depths, logprobs, 6, 60)
            assert torch.equal(out.rows, expected[3])
            assert torch.equal(out.tree.parents, expected[1])
        return {"topk_prune": _baselines.topk_prune, **locals()}
