"""Giving a model's own passes the CPU's matrix product, which ours have anyway."""

from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from treespec.targets._cpu import Prepacked

Model = TypeVar("Model", bound=torch.nn.Module)


def prepack(model: Model) -> Model:
    """Speeds up the model's linear layers on a CPU, also outside tree decoding, and returns it.

    The product reads the weights where they lie, so it keeps no copy. Results change by rounding
    only. Training, autocast and compiled code get torch's product.
    """
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and "forward" not in vars(module):
            module.forward = _Packed(module)
    return model


class _Packed(Prepacked):
    """Pickled models name this class."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packed, (self.module,)
