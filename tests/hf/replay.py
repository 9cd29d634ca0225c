"""CUDA graphs' rules on the CPU: a capture notes every operation, and a replay runs only those.

So a Python value stays frozen, and a buffer that was rebound stays the old one. Reading a value on
the host, a shape that depends on values, and a tensor made from host data are errors.
"""

from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from treespec import Accepted, Tree
from treespec.decode import _acceptance, _cache, _cuda_graph, _growth, _step
from treespec.heads import _dflash, _drafting, _head
from treespec.hf import _draft_model
from treespec.modeling.recurrent import _paths

aten = torch.ops.aten
# torch does not see these calls, which on CUDA are kernels. One missing here is not replayed.
CORE_CALLS = {
    _step: ["prune"],
    _acceptance: ["_argmax", "accept", "accept_greedy", "accept_sampled", "truncate"],
    _cache: ["attention_mask", "compact_kv"],
    _paths: ["attention_mask"],
    _growth: ["prune", "Tree"],
    _draft_model: ["Tree"],
    _drafting: ["Tree"],
    _head: ["Tree"],
    _dflash: ["Tree", "best_first"],
}


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.calls, self.originals, self.made, self.in_call = [], [], [], False

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options = options or {}
        if op is aten.lift_fresh.default and args[0].ndim:
            raise RuntimeError("a graph cannot take data from the host")
        if op.is_view or "empty" in op.name():
            return op(*args, **options)
        if op in (aten.index.Tensor, aten.index_put_.default):
            by_values = any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                *op.tags
            }
        if by_values:
            raise RuntimeError(f"a graph cannot wait for the result of {op}")
        given = (
            dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options
        )
        written = [
            given[each.name]
            for each in op._schema.arguments
            if each.alias_info is not None and each.alias_info.is_write
        ]
        result = self.note(op, args, options, written)
        if not written and op is not aten._unsafe_view.default:
            self.made += tensors_of(result)
        return result

    def note(self, function, args, options, written):
        self.in_call = True
        try:
            self.originals += [(each, each.clone()) for each in written]
            result = function(*args, **options)
            tensors_of(result)  # On the host, a field is wrapped as a tensor when first read.
        finally:
            self.in_call = False
        self.calls.append((function, args, options, result))
        return result

    def replay(self):
        for function, args, options, result in self.calls:
            again = function(*args, **options)
            for kept, new in zip(tensors_of(result), tensors_of(again), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def tensors_of(result):
    if isinstance(result, Tree):
        return [result.tokens, result.parents, result.depths, result.sizes]
    if isinstance(result, Accepted):
        return [result.rows, result.tokens, result.counts]
    if isinstance(result, tuple | list):
        return [tensor for each in result for tensor in tensors_of(each)]
    return [result] if isinstance(result, torch.Tensor) else []


class Kernel:
    """A call into the core, which a capture notes as one operation."""

    def __init__(self, function):
        self.function = function

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, *args, **options):
        if Graph.capturing is None or Graph.capturing.in_call:
            return self.function(*args, **options)
        written = tree_leaves(args[0]) if self.function.__name__ == "compact_kv" else []
        with _disable_current_modes():
            return Graph.capturing.note(self.function, args, options, written)


def refusing(read):
    def refuse(tensor, *args, **options):
        if not Graph.capturing.in_call:
            raise RuntimeError("a graph cannot wait for a value")
        return read(tensor, *args, **options)

    return refuse


class ReplayedGraphs:
    """Stands in for `CudaGraphs`."""

    def __init__(self, device):
        self.pool = []

    obstacle = staticmethod(lambda device: None)
    capture_stream = staticmethod(nullcontext)

    def capture(self, function):
        graph = Graph.capturing = Graph()
        reads = {name: refusing(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        try:
            with patch.multiple(torch.Tensor, **reads), graph:
                result = function()
        finally:
            Graph.capturing = None
            for tensor, original in reversed(graph.originals):  # A real capture runs nothing.
                tensor.copy_(original)
        self.pool.append(graph)
        return lambda: self.replay(graph), result

    def replay(self, graph):
        """Graphs share their memory, so a replay spoils what the others have made."""
        for tensor in (tensor for each in self.pool for tensor in each.made):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        graph.replay()


def install(monkeypatch):
    monkeypatch.setattr(_cuda_graph, "CudaGraphs", ReplayedGraphs)
    for module, names in CORE_CALLS.items():
        for name in names:
            monkeypatch.setattr(module, name, Kernel(getattr(module, name)))
