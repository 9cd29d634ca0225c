"""The CPU kernels in place of single operations, for a pass that runs a model's own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treespec.cpu import _kernels
from treespec.ops._layout import Scoring
from treespec.targets._stock import is_unchanged


class CpuOperations(TorchFunctionMode):
    """Runs this thread's products, activations and, if `attends`, causal attention on the kernels.

    Each stands in for one of torch's own operations, so the code that calls it runs as written.
    """

    def __init__(self, *, attends: bool = False) -> None:
        super().__init__()
        self._kernels = KERNELS | ATTENTION if attends else KERNELS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel, kwargs = self._kernels.get(func), kwargs or {}
        if kernel is not None and _kernels.can_replace_torch():
            result = kernel(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


# Each takes its operation's arguments, and returns None if the kernel does not support them.


def _linear(input: Any, weight: Any, bias: Any = None, **rest: Any) -> Tensor | None:
    return None if rest else _kernels.multiply(input, weight, bias)


def _addmm(*operands: Any, **rest: Any) -> Tensor | None:
    if rest or len(operands) != 3 or operands[1].ndim != 2:
        return None
    return _kernels.multiply(operands[1], operands[2], operands[0], True)


def _grouped(*operands: Any, offs: Any = None, **rest: Any) -> Tensor | None:
    if len(operands) != 2 or offs is None or any(each is not None for each in rest.values()):
        return None
    return _kernels.multiply_groups(*operands, offs.tolist())


def _silu(input: Any, inplace: bool = False) -> Tensor | None:
    return None if inplace else _kernels.activate(_kernels.SILU, input)


def _gelu(input: Any, approximate: str = "none", **rest: Any) -> Tensor | None:
    function = {"none": _kernels.GELU, "tanh": _kernels.GELU_TANH}.get(approximate)
    return None if rest or function is None else _kernels.activate(function, input)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """A prompt's attention, so that its tokens get the bits that they would in a tree."""
    if dropout_p or query.ndim != 4 or not (enable_gqa or key.shape[1] == query.shape[1]):
        return None
    (batch, _, rows, size), slots, past = query.shape, key.shape[2], 0
    if attn_mask is not None:
        if is_causal or attn_mask.dtype != torch.bool or attn_mask.shape[1:] != (1, rows, slots):
            return None
        attn_mask = attn_mask[:, 0]
    elif not is_causal:
        if rows > 1:
            return None
        past = slots - 1
    starts = torch.arange(0, batch * rows + 1, rows, device="cpu")
    layout = starts, starts.new_full((batch,), past), starts[1:] * 0, None, attn_mask, None, None
    scoring = Scoring(size**-0.5 if scale is None else scale, None, None)
    mixed = _kernels.attend(query, key, value, layout, scoring)
    return None if mixed is None else mixed.transpose(1, 2)


KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    torch._C._nn.linear: _linear,
    torch._C._nn.gelu: _gelu,
    torch._C._VariableFunctions.addmm: _addmm,
    getattr(torch._C._VariableFunctions, "_grouped_mm", None): _grouped,
}
# This one is written in Python, and may have been patched before treespec was imported.
KERNELS |= {nn.functional.silu: _silu} if is_unchanged(nn.functional, "silu") else {}
ATTENTION = {torch._C._nn.scaled_dot_product_attention: _attention}


class Prepacked:
    """A `forward` for a linear layer that uses the CPU kernel outside treespec's passes too."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        forward = type(self.module).forward
        if torch.compiler.is_compiling() or torch._C._is_torch_function_mode_enabled():
            return forward(self.module, *inputs, **options)
        with CpuOperations():
            return forward(self.module, *inputs, **options)
