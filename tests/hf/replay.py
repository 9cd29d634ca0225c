"""Emulates CUDA graphs on the CPU: a capture records every operation, and a replay runs only those.

So a Python value stays frozen, and a replay still uses the old buffer after a name is rebound.
Reading a value on the host, a shape that depends on values, and a tensor made from host data are
errors.
"""

import inspect
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import get_ident
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.hf.card import Cuda, Stream  # noqa: F401
from treespec import Accepted, Tree
from treespec.decode import _acceptance, _card_memory, _cuda_graph, _runner, _sampling, _workspace
from treespec.heads import _draft_model, _drafting, _growth, _head
from treespec.targets import _kv
from treespec.targets.recurrent import _paths

aten = torch.ops.aten
# Calls into the core, which are kernels on CUDA and which torch does not see. A call that is
# missing from this table is not replayed.
CORE_CALLS = {
    _runner: ["Tree"],
    _acceptance: ["argmax", "accept", "accept_greedy", "attention_mask", "truncate"],
    _sampling: ["argmax", "accept_sampled", "Tree"],
    _kv: ["attention_mask", "compact_kv"],
    _paths: ["attention_mask"],
    _growth: ["prune", "Tree"],
    _draft_model: ["Tree"],
    _drafting: ["Tree"],
    _head: ["Tree", "best_first"],
}


class Graph(TorchDispatchMode):
    capturing = None

    def __init__(self):
        super().__init__()
        self.thread = get_ident()
        self.calls, self.originals, self.made, self.in_call = [], [], [], False

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options = options or {}
        with self:  # In inference mode, composite operations arrive whole.
            if (parts := op.decompose(*args, **options)) is not NotImplemented:
                return parts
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

    @contextmanager
    def recording(self):
        """While one thread captures, no other can draw random numbers."""

        def no_draw(*_, **__):
            raise RuntimeError("a capture has marked the generator")

        reads = {name: refusing(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        with ExitStack() as stack:
            stack.enter_context(patch.object(Graph, "capturing", self))
            stack.enter_context(patch.multiple(torch.Tensor, **reads, exponential_=no_draw))
            stack.enter_context(self)
            yield
        while self.originals:  # A real capture runs nothing.
            tensor, original = self.originals.pop()
            tensor.copy_(original)

    def replay(self):
        for function, args, options, result in self.calls:
            again = function(*args, **options)
            for kept, new in zip(tensors_of(result), tensors_of(again), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def is_recording():
    graph = Graph.capturing
    return graph is not None and graph.thread == get_ident() and not graph.in_call


def tensors_of(result):
    if isinstance(result, Tree):
        return [result.tokens, result.parents, result.depths, result.sizes]
    if isinstance(result, Accepted):
        return [result.rows, result.tokens, result.counts]
    if isinstance(result, tuple | list):
        return [tensor for each in result for tensor in tensors_of(each)]
    return [result] if isinstance(result, torch.Tensor) else []


class Kernel:
    """A call into the core, which a capture records as one operation."""

    def __init__(self, function):
        self.function = function

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, *args, **options):
        if not is_recording():
            return self.function(*args, **options)
        written = tree_leaves(args[0]) if self.function.__name__ == "compact_kv" else []
        with _disable_current_modes():
            return Graph.capturing.note(self.function, args, options, written)


def refusing(read):
    def refuse(tensor, *args, **options):
        if is_recording():
            raise RuntimeError("a graph cannot wait for a value")
        return read(tensor, *args, **options)

    return refuse


def install(monkeypatch):
    """Puts the stand-in for `torch.cuda` under the real capturing code, and returns it."""
    cuda = Cuda(Graph)
    for module in _card_memory, _cuda_graph, _workspace:
        monkeypatch.setattr(module, "torch", cuda.torch())
    monkeypatch.setattr(_cuda_graph, "import_cupy", cuda.cupy)
    monkeypatch.setattr(_cuda_graph, "obstacle", lambda device: None)
    monkeypatch.setattr(_cuda_graph, "_idle_streams", defaultdict(list))
    monkeypatch.setattr(_card_memory, "_holders", WeakSet())
    monkeypatch.setattr(
        _card_memory, "_observe_torch", cache(inspect.unwrap(_card_memory._observe_torch))
    )
    for module, names in CORE_CALLS.items():
        for name in names:
            monkeypatch.setattr(module, name, Kernel(getattr(module, name)))
    return cuda
