"""Our calls against their lower bounds: an empty method, memset and memcpy."""

import ctypes
import subprocess
import sys
import tempfile
import threading
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

import treespec

from ._comparison import _Comparison, need, torch

CALLS = {
    "accept": "accept(tree, target, out=accepted)",
    "accept_greedy": "accept_greedy(tree, logits, out=accepted)",
    "accept_sampled": "accept_sampled(tree, logits, seed=1, position=9, out=accepted)",
    "assign": "tree.assign(tokens, parents)",
    "fill": "topology.fill(table, 1, out=tree)",
    "pack_beams": "pack_beams(table, 1, out=packed)",
    "position_ids": "position_ids(tree, 100, out=positions)",
    "attention_mask": "attention_mask(tree, 100, out=mask)",
    "bit_mask": "bit_mask(tree, out=bits)",
    "truncate": "truncate(accepted, end_tokens=target, limit=8, out=accepted)",
    "compact_kv": "compact_kv(kv, accepted, 100)",
    "to_sglang": "formats.to_sglang(tree, 100, out=sglang)",
}


@cache
def empty_object():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.pyx")
        source.write_text("cdef class Empty:\n    def method(self):\n        pass\n")
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "-i", source.name]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        sys.path.append(folder)
        return import_module("empty").Empty()


class SmallCall(_Comparison):
    """A tree of 8 rows, a vocabulary of 16, and one cache array with one row to move."""

    baseline, against = "empty.method()", "an empty Cython method"
    before_baseline = "global empty; empty = empty_object()"
    # It is the same for every case, and each of asv's processes would have to compile it.
    track_baseline = None
    params, param_names = (list(CALLS), ["numpy", "torch"]), ("call", "library")

    def prepare(self, call, library):
        self.ours, self.at_most = CALLS[call], 4 if call == "accept" else np.inf
        need(torch or library == "numpy", "torch")
        array = np.array if library == "numpy" else torch.tensor
        topology, table = (
            treespec.TreeShape([1, 2, 2, 2]).topology(),
            array(np.arange(8).reshape(4, 2)),
        )
        tree, target = topology.fill(table, 1), array([0, 2, 5, 9, 9, 9, 9, 9])
        tokens, parents = array(tree.tokens.tolist()), array(tree.parents.tolist())
        logits = array(9 * np.eye(16, dtype=np.float32)[target.tolist()])
        accepted, kv = treespec.accept(tree, target), array(np.zeros((2, 128, 64), np.float16))
        packed, positions = treespec.pack_beams(table, 1), treespec.position_ids(tree)
        mask, bits = treespec.attention_mask(tree, 100), treespec.bit_mask(tree)
        sglang = treespec.formats.to_sglang(tree, 100)
        return {"empty_object": empty_object, **locals()}


class TensorAccess(SmallCall):
    """A call that reads a tensor and one that writes one, as each fast path is turned on."""

    PATHS = ("Python", "DLPack", "handle", "counter", "keys")
    params, param_names = (["accept", "position_ids"], PATHS), ("call", "up to")

    def prepare(self, call, path):
        from treespec.core._tensors import use_fast_paths

        names = super().prepare(call, "torch")
        self.at_most = np.inf
        self.undo.callback(use_fast_paths)
        use_fast_paths(self.PATHS.index(path))
        return names


class TensorAccessBesideThread(TensorAccess):
    """The same while another thread runs Python, and so takes the GIL whenever it is released."""

    params = (["accept"], ("counter", "keys"))
    summary = staticmethod(np.mean)  # The best time is that of a round which never lost the GIL.

    def prepare(self, call, path):
        names, self.done = super().prepare(call, path), threading.Event()
        thread = threading.Thread(target=self.spin, daemon=True)
        thread.start()
        self.undo.callback(thread.join)
        self.undo.callback(self.done.set)
        return names

    def spin(self):
        while not self.done.is_set():
            pass

    def times(self, sides):
        return [[self.timers[side].timeit(4000) / 4000 for side in sides] for _ in range(5)]


class LargeMask(_Comparison):
    ours, baseline = "attention_mask(tree, 8192, out=out)", "memset(address, 1, size)"
    against, at_most, params = "memset", 1.5, (["bool", "float16", "float32"],)

    def prepare(self, dtype):
        parents = self.rng.integers(0, np.maximum(np.arange(64), 1), (16, 64))
        tree = treespec.Tree(parents, parents)
        out = treespec.attention_mask(tree, 8192, dtype=dtype)
        return {"memset": ctypes.memset, "address": out.ctypes.data, "size": out.nbytes, **locals()}


class LargeCompaction(_Comparison):
    """32 layers, 64 requests, 8 heads of 128 in float16, and 4 rows to move in each."""

    ours, baseline = "compact_kv(kv, accepted, 8, axis=axis)", "memmove(target, source, size)"
    against, at_most, params = "memcpy of as many bytes", 1.5, (["B,H,T,D", "B,T,H,D"],)

    def prepare(self, layout):
        axis = layout.split(",").index("T")
        kv = [np.ones((64, 8, 24, 128), np.float16) for _ in range(64)]
        kv = [np.ascontiguousarray(array.swapaxes(2, axis)) for array in kv]
        rows = np.tile([0, 2, 5, 9, 14] + [-1] * 11, (64, 1))
        accepted, size = treespec.Accepted(rows, rows, 5), 64 * 64 * 4 * 8 * 128 * 2
        buffers = np.ones((2, size), np.uint8)
        target, source = (each.ctypes.data for each in buffers)
        return {"memmove": ctypes.memmove, **locals()}


class TenTimes(_Comparison):
    """Ten times the rows should take ten times as long, or a little more if a call uses a heap."""

    against, at_most = "the same call on 6,400 rows", np.inf
    params = (["Tree", "pack_beams", "best_first", "prune", "accept_rejection"],)
    ours, baseline = "large()", "small()"

    def prepare(self, call):
        return {"large": self.call(call, 64_000), "small": self.call(call, 6400)}

    def call(self, name, rows):
        parents = self.rng.integers(0, np.maximum(np.arange(rows), 1))
        tree, beams = treespec.Tree(parents % 2, parents), self.rng.integers(0, 9, (rows // 8, 8))
        scores, halves = -self.rng.random((rows, 8)), np.full((rows, 2), 0.5)
        return {
            "Tree": lambda: treespec.Tree(parents, parents),
            "pack_beams": lambda: treespec.pack_beams(beams, 0),
            "best_first": lambda: treespec.best_first(beams[:8], scores[:8], 0, nodes=rows),
            "prune": lambda: treespec.prune(tree, scores[:, 0], nodes=rows // 2),
            "accept_rejection": lambda: treespec.accept_rejection(
                tree, scores[:, :2], halves, seed=0, position=0, replacement=True
            ),
        }[name]
