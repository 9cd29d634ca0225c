"""Cheap verify passes on a CPU, where stock matrix products cost double from two rows on."""

import ctypes
from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from treespec.hf._records import record_of

MOST_ROWS = 64  # For more, as in a prefill, the stock product is faster.
Model = TypeVar("Model", bound=torch.nn.Module)


def prepack(model: Model) -> Model:
    """Speeds up the model's float32 CPU linear layers for a few rows, in place, and returns it.

    Each keeps a second copy of its weights in oneDNN's layout. Results change by rounding only.
    Where torch lacks oneDNN, the layers multiply in the other order, which needs no copy.
    Call it again after changing part of a weight through `.data`, which leaves no trace.
    """
    for module in model.modules():
        hooked = "forward" in vars(module) and not isinstance(module.forward, _Packed)
        plain = type(module) in (torch.nn.Linear, Conv1D) and not hooked
        if plain and _is_plain(module.weight):
            module.forward = _Packed(module)
    record_of(model).curves.clear()
    return model


def _is_plain(weight: Any) -> bool:
    on_cpu = type(weight) is torch.nn.Parameter and weight.is_cpu
    return on_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


class _Packed:
    """A layer's `forward`. It packs again when the weights change, and stands back for autograd."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.state: tuple[Any, ...] = ()
        self.packed: torch.Tensor | None = None
        if _is_plain(getattr(module, "weight", None)):  # Not yet, while it is being unpickled.
            self.pack()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.module,)

    def matrix(self) -> Any:
        return self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight

    def current_state(self) -> tuple[Any, ...]:
        """A write through `.data`, as in a LoRA merge, shows only in the values themselves."""
        weight = self.module.weight
        sample = ctypes.string_at(weight.data_ptr(), min(64, weight.nbytes))
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version, sample

    def pack(self) -> None:
        self.state = self.current_state()
        try:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(
                self.matrix().detach().contiguous()
            )
            self.product(self.module.weight.new_zeros(1, self.matrix().shape[1]))
        except (AttributeError, RuntimeError):  # These operations are private, and may be absent.
            self.packed = None

    def product(self, inputs: torch.Tensor) -> Any:
        bias = self.module.bias
        if self.packed is not None:
            return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, bias, "none", [], "")
        outputs = (self.matrix() @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
        return (outputs if bias is None else outputs + bias).reshape(*inputs.shape[:-1], -1)

    def __call__(self, inputs: torch.Tensor) -> Any:
        if torch.compiler.is_compiling():
            return type(self.module).forward(self.module, inputs)
        few_rows = 0 < inputs.numel() <= MOST_ROWS * inputs.shape[-1]
        usual = few_rows and inputs.dtype == torch.float32 and _is_plain(self.module.weight)
        if not usual or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return type(self.module).forward(self.module, inputs)
        if self.state != self.current_state():
            self.pack()
        return self.product(inputs)
