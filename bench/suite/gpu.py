"""Skipped without a GPU and CuPy."""

from functools import partial
from time import perf_counter

import numpy as np

import treespec

from . import _baselines
from ._comparison import _Comparison, torch
from .building import searched_beams

MODES = ["eager", "graph"]


def step_sides(batch, device, vocabulary=151_936, layers=32):
    """Returns two functions that each do a whole step, with treespec and with torch operations.

    It runs both once, and asserts that their results are equal.
    """
    rng = np.random.default_rng(0)
    beams = torch.tensor(searched_beams(rng, batch, 8, 4) % vocabulary, device=device)
    past = torch.tensor(rng.integers(100, 200, batch), device=device)
    tree, beam_rows = packed = treespec.pack_beams(beams, past)
    logits = torch.randn(batch, 33, vocabulary, dtype=torch.float16, device=device)
    above = torch.nn.functional.pad(beam_rows[:, 5, :2], (1, 0))
    logits[torch.arange(batch)[:, None], above, beams[:, 5, :3]] = 50
    stacked = torch.randn(2 * layers, batch, 4, 256, 64, dtype=torch.float16, device=device)
    cache, positions = list(stacked.clone()), treespec.position_ids(tree)
    mask = treespec.attention_mask(tree, length=256, dtype=torch.float16)
    accepted = treespec.Accepted.empty(33, batch=batch, like=beams)

    def ours():
        treespec.pack_beams(beams, past, out=packed)
        treespec.position_ids(tree, past, out=positions)
        treespec.attention_mask(tree, past, length=256, out=mask)
        treespec.accept_greedy(tree, logits, out=accepted)
        treespec.compact_kv(cache, accepted, past)

    def theirs():
        return _baselines.torch_step(beams, past, past, logits, stacked)

    ours()
    for found, expected in zip(
        (tree.tokens, positions, mask, accepted.counts), theirs(), strict=True
    ):
        assert torch.equal(found, expected)
    assert torch.equal(torch.stack(cache), stacked)
    return ours, theirs


def replayed(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # Holding `step` keeps the graph's buffers alive.


class _OnCard(_Comparison):
    """Calls follow each other with no wait, and the clock waits for the last.

    So a time is the host's or the card's, whichever is longer. In a graph it is the card's.
    """

    needs_gpu, ours, baseline = True, "ours()", "theirs()"

    @staticmethod
    def clock():
        torch.cuda.synchronize()
        return perf_counter()

    def sides(self, mode, *sides):
        ours, theirs = map(replayed, sides) if mode == "graph" else sides
        return {"ours": ours, "theirs": theirs}


class DevicePrefixTree(_OnCard):
    against, at_least = "ReDrafter's pairwise torch code", 10
    params, param_names = (["64x16x5"], MODES), ("size", "mode")

    def prepare(self, size, mode):
        beams = torch.from_numpy(searched_beams(self.rng, *map(int, size.split("x")))).cuda()
        theirs = partial(_baselines.pairwise_prefix_tree, beams)
        assert torch.equal(treespec.prefix_tree(beams), theirs())
        return self.sides(mode, self.call(beams), theirs)

    def call(self, beams):
        return partial(treespec.prefix_tree, beams, out=treespec.prefix_tree(beams))


class DevicePackAndMask(DevicePrefixTree):
    def call(self, beams):
        packed = treespec.pack_beams(beams, 0, width="fit")
        mask = treespec.attention_mask(packed.tree)
        pack, write = treespec.pack_beams, treespec.attention_mask
        return lambda: write(pack(beams, 0, out=packed).tree, out=mask)


class DeviceMask(_OnCard):
    against, at_most, params = "the card's memset", 1.25, (["bool", "float16"],)

    def prepare(self, dtype):
        import cupy

        parents = torch.tensor(self.rng.integers(0, np.maximum(np.arange(64), 1), (512, 64))).cuda()
        write = partial(treespec.attention_mask, treespec.Tree(parents, parents), 32_768)
        out, stream = write(dtype=getattr(torch, dtype)), torch.cuda.current_stream().cuda_stream
        memset = partial(cupy.cuda.runtime.memsetAsync, out.data_ptr(), 1, out.nbytes, stream)
        return self.sides("eager", partial(write, out=out), memset)


class WholeStep(_OnCard):
    against, at_least = "the step in torch operations", 10
    params, param_names = ([1, 16, 256], MODES), ("batch", "mode")

    def prepare(self, batch, mode):
        return self.sides(mode, *step_sides(batch, "cuda"))
