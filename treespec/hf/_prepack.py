"""Using treespec's CPU matrix product in a model's own passes. Tree decoding uses it anyway."""

from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from treespec.targets.cpu._operations import Prepacked

Model = TypeVar("Model", bound=torch.nn.Module)


def prepack(model: Model) -> Model:
    """Speeds up the model's linear layers on a CPU, also outside tree decoding. Returns the model.

    The kernel reads the weights in place, so no copy is kept. Results change by rounding only.
    Training, autocast and compiled code still use torch's matrix product.
    """
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and "forward" not in vars(module):
            module.forward = _Packed(module)
    return model


class _Packed(Prepacked):
    """Pickled models refer to this class by name, so it must not be moved or renamed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.module,)
