"""Running a model in float32, whatever its own dtype, so that rounding cannot hide a fault.

A weight is converted when an operation reads it, so the model is neither changed nor copied. A
large matrix need not be read at all: with a narrow random one in its place, the model keeps its
architecture and its settings, and takes the time of a small one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from treespec.targets._models import device_of, uses_tf32
from treespec.targets._twin import Module, twin
from treespec.targets.exactness._quantised import quantised_layers

aten = torch.ops.aten
HALF = torch.float16, torch.bfloat16
PIECE = 2**20  # elements of a matrix that are converted at a time
RANK = 64  # of the random linear map that replaces a large matrix or a quantised layer
LARGE = 2**17  # elements of a matrix


def without_quantisation(model: Module) -> Module:
    """Returns a twin with random linear maps for the quantised layers, which round their inputs."""
    quantised = set(quantised_layers(model).values())

    def forward(layer: Any, rows: Tensor, *_: Any, **__: Any) -> Tensor:
        return _random_map(rows, layer.out_features)

    return twin(model, lambda module: {"forward": forward} if module in quantised else {})


@contextmanager
def in_float32(model: Any, *, narrows: bool) -> Iterator[None]:
    """Makes this thread run the model in float32. If it `narrows`, large matrices are not read."""
    device, weights = device_of(model), list(model.parameters())
    narrows = narrows and any(each.numel() > LARGE for each in weights)
    with ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if narrows or any(each.dtype in HALF for each in weights) or uses_tf32(device):
            stack.enter_context(_Widening(narrows))
            stack.enter_context(_WideningConvolutions())
        yield


class _WideningConvolutions(TorchFunctionMode):
    """A convolution checks the dtype of its bias before a dispatch mode sees it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv1d, torch.conv2d):
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **kwargs or {})


class _Widening(TorchDispatchMode):
    def __init__(self, narrows: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.narrows = narrows

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite operations such as `linear` and `to` arrive undecomposed.
        with self:
            if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        if op.is_view:  # such as a weight's transpose
            return op(*args, **kwargs)
        if op in (aten.embedding.default, aten.index.Tensor, aten.index_select.default):
            return _widened(op(*args, **kwargs))
        if op is aten.mm.default:
            return self._product(*args)
        if op is aten.addmm.default and not kwargs:
            return self._product(*args[1:]) + _widened(args[0])
        # The matrices of experts. A `bmm` of attention has no operand in half precision here.
        is_experts = op.__name__.startswith("_grouped_mm") or (
            op is aten.bmm.default and args[1].dtype in HALF
        )
        if is_experts and self._is_large(args[1]):
            return _random_map(args[0], args[1].shape[-1])
        written = args[:1] if op._schema.is_mutable else ()
        return op(*written, *tree_map(_widened, args[len(written) :]), **tree_map(_widened, kwargs))

    def _is_large(self, matrix: Tensor) -> bool:
        is_plain = type(matrix) in (Tensor, torch.nn.Parameter)
        return self.narrows and is_plain and matrix.shape[-2:].numel() > LARGE

    def _product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        is_large = self._is_large(matrix) and min(matrix.shape) > RANK
        return _random_map(rows, matrix.shape[1]) if is_large else _product(rows, matrix)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF else value
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    dtype = torch.float64 if uses_tf32(rows.device) else _widened(rows.dtype)
    # A tensor subclass, such as a sharded weight, cannot be split into pieces.
    if type(matrix) not in (Tensor, torch.nn.Parameter):
        return rows.to(dtype).mm(matrix.to(dtype)).to(_widened(rows.dtype))
    pieces = matrix.split(max(1, PIECE // max(1, len(matrix))), 1)
    return torch.cat([rows.to(dtype).mm(each.to(dtype)) for each in pieces], 1).to(
        _widened(rows.dtype)
    )


def _random_map(rows: Tensor, size: int) -> Tensor:
    down, up = (_random_factor(each, rows.device) for each in (rows.shape[-1], size))
    # The roll keeps a square matrix from being symmetric. The gain is below 1, so that errors do
    # not grow from layer to layer.
    narrow = _product(rows.flatten(0, -2).float(), down).roll(1, -1)
    mapped = _product(narrow * (0.5 / (rows.shape[-1] * RANK) ** 0.5), up.T)
    return mapped.view(*rows.shape[:-1], size)


def _random_factor(size: int, device: torch.device) -> Tensor:
    return torch.from_numpy(_random_rows(size)).to(device)


@lru_cache(8)
def _random_rows(size: int) -> np.ndarray:
    return np.random.default_rng(size).standard_normal((size, RANK), np.float32)
