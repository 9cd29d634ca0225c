"""From the target's output to a path."""

import numpy as np

import treespec

from . import _baselines
from ._comparison import _Benchmark, _Comparison, need, tensor, torch

VOCABULARY = 151_936
PATHS = ["likeliest", "runner-up"]


class AcceptPath(_Comparison):
    ours, baseline = "draft.accept_path(v)", "walk(spine, hedges, v.tolist())"
    against, at_least, params = "the walk in plain Python", 5, (["1,2,2,2"],)

    def prepare(self, shape):
        draft = treespec.TreeDraft(treespec.TreeShape.parse(shape))
        draft.fill(self.rng.permutation(32_000)[:8].reshape(4, 2))
        spine, hedges = draft.spine, [[] for _ in range(5)]
        for row, hedge in enumerate(draft.hedges, 5):
            hedges[hedge.depth].append((row, hedge.token))
        v = np.array([*spine[:3], draft.hedges[2].token, *self.rng.integers(0, 32_000, 4)])
        assert draft.accept_path(v) == _baselines.walk_draft(spine, hedges, v.tolist())
        return {"walk": _baselines.walk_draft, **locals()}


def four_row_path(rng, lead):
    """A tree of 32 rows, and random logits that favour the path through rows 0, 1, 3 and 7.

    In each of those rows, the favoured token has the logit `lead`.
    """
    tree = treespec.Tree(tensor(np.arange(32) * 4700), [0, *(row // 2 for row in range(31))])
    logits = tensor(2.5 * rng.standard_normal((32, VOCABULARY), np.float32))
    logits[[0, 1, 3, 7], [4700, 3 * 4700, 7 * 4700, 99_999]] = lead
    return tree, logits


class AcceptGreedy(_Comparison):
    ours, baseline = "accept_greedy(tree, logits, out=out)", "logits.argmax(-1)"
    against, params = "torch's argmax of all 32 rows", (["float32", "bfloat16"],)
    baseline_needs_torch = True

    def prepare(self, dtype):
        self.at_least = {"float32": 50, "bfloat16": 200}[dtype]
        tree, logits = four_row_path(self.rng, 20)
        if dtype == "bfloat16":
            need(torch, "torch")
            logits = logits.bfloat16()
        out = treespec.accept_greedy(tree, logits)
        assert out.counts == 4
        return locals()


class AcceptSampled(_Comparison):
    """The baseline applies no filter, even where treespec does."""

    ours = "accept_sampled(tree, logits, seed=seed, position=0, top_p=top_p, out=out)"
    baseline = "torch.multinomial(visited.softmax(-1), 1)"
    against, at_least, params = "softmax and multinomial on the 4 rows", 15, ([1.0, 0.95], PATHS)
    param_names, baseline_needs_torch = ("top_p", "path"), True

    def prepare(self, top_p, path):
        tree, logits = four_row_path(self.rng, 16)  # The lead token has about 70% of the mass.
        if path == "runner-up":  # Top-p must then sum the mass of the likelier tokens.
            logits[:, 77] = 16.1
        visited, out = logits[[0, 1, 3, 7]], treespec.Accepted.empty(32)
        for seed in range(10_000):
            treespec.accept_sampled(tree, logits, seed=seed, position=0, top_p=top_p, out=out)
            if out.counts == 4:
                return locals()
        raise AssertionError("no seed takes the whole path")


class RejectionRules(_Benchmark):
    """A binary tree of depth 4, drafted from noisy target logits."""

    params = (["traversal", "tokenwise"], [True, False])
    param_names = ("method", "replacement")

    def track_passes_a_token(self, method, replacement):
        """asv takes a rise for a regression, so this is the inverse of tokens a pass."""
        rng, steps = np.random.default_rng(0), 20_000
        logits = 2 * rng.standard_normal((steps, 31, 32), np.float32)
        draft = np.exp(logits + 1.5 * rng.standard_normal(logits.shape, np.float32))
        draft /= draft.sum(-1, keepdims=True)
        # In a race of exponential times, the tokens arrive in the order of draws without
        # replacement. The winners of two races are two draws with replacement.
        races = rng.standard_exponential((2, steps, 15, 32), np.float32) / draft[:, :15]
        drawn = np.stack(races.argmin(-1), -1) if replacement else races[0].argsort()[..., :2]
        parents = np.tile(np.maximum(np.arange(31) - 1, 0) // 2, (steps, 1))
        tree = treespec.Tree(np.pad(drawn.reshape(steps, 30), ((0, 0), (1, 0))), parents)
        options = {"position": 0, "method": method, "replacement": replacement}
        accepted = treespec.accept_rejection(tree, logits, draft, seed=np.arange(steps), **options)
        return 1 / float(accepted.counts.mean())

    track_passes_a_token.unit = "passes"
