"""Cheap verify passes on a CPU, where stock matrix products cost double from two rows on."""

import ctypes
from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from treespec.hf._products import fastest_product
from treespec.hf._records import record_of

MOST_ROWS = 64  # For more, as in a prefill, the stock product is faster.
Model = TypeVar("Model", bound=torch.nn.Module)


def prepack(model: Model) -> Model:
    """Speeds up the model's float32 CPU linear layers for a few rows, in place, and returns it.

    Each keeps a second copy of its weights, in another layout. Results change by rounding only.
    Call it again after changing part of a weight through `.data`, which leaves no trace.
    """
    for module in model.modules():
        hooked = "forward" in vars(module) and not isinstance(module.forward, _Packed)
        plain = type(module) in (torch.nn.Linear, Conv1D) and not hooked
        if plain and _is_plain(module.weight):
            module.forward = _Packed(module)
    record_of(model).curves.clear()
    return model


def is_prepacked(model: torch.nn.Module) -> bool:
    return any(isinstance(vars(module).get("forward"), _Packed) for module in model.modules())


def _is_plain(weight: Any) -> bool:
    on_cpu = type(weight) is torch.nn.Parameter and weight.is_cpu
    return (
        on_cpu and weight.dtype == torch.float32 and weight.is_contiguous() and weight.numel() > 0
    )


class _Packed:
    """A layer's `forward`. It packs again when the weights change, and stands back for autograd."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.state: tuple[Any, ...] = ()
        weight = getattr(module, "weight", None)
        if _is_plain(weight):  # Not yet, while it is being unpickled.
            self.pack(weight)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.module,)

    def pack(self, weight: Any) -> None:
        matrix = weight.detach().T if isinstance(self.module, Conv1D) else weight.detach()
        self.product, self.depth = fastest_product(matrix), matrix.shape[1]
        self.state = _state_of(weight)

    def __call__(self, inputs: torch.Tensor) -> Any:
        module = self.module
        if not torch.compiler.is_compiling() and _is_inference_on(inputs):
            weight = module._parameters.get("weight")
            if _is_plain(weight):
                if self.state != _state_of(weight):
                    self.pack(weight)
                if inputs.shape[-1] == self.depth:
                    outputs = self.product(inputs.contiguous())
                    return outputs if (bias := module.bias) is None else outputs.add_(bias)
        return type(module).forward(module, inputs)


def _is_inference_on(inputs: Any) -> bool:
    """Whether these are a few real rows, whose product nothing traces or differentiates."""
    return (
        type(inputs) is torch.Tensor
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and inputs.layout == torch.strided
        and inputs.ndim > 0
        and not inputs.is_neg()
        and 0 < inputs.numel() <= MOST_ROWS * inputs.shape[-1]
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())
        and not torch._C._are_functorch_transforms_active()
    )


def _state_of(weight: Any) -> tuple[Any, ...]:
    """A write through `.data`, as in a LoRA merge, shows only in the values themselves."""
    address = weight.data_ptr()
    sample = ctypes.string_at(address, min(64, weight.nbytes))
    return address, 0 if weight.is_inference() else weight._version, sample
