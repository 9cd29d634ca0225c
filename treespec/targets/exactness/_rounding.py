"""Whether the width of a pass can change a model's text, by changing how its rows are rounded."""

from typing import Any

import torch

from treespec.decode._protocols import Target
from treespec.targets._models import device_of, uses_tf32
from treespec.targets.exactness._quantised import quantised_layers


def width_may_change_text(model: Any, target: Target) -> bool:
    """Whether the model computes in low precision with kernels whose rounding depends on width.

    In float32 the differences are too small to matter.
    """
    return not target.rows_are_independent and _is_low_precision(model)


def _is_low_precision(model: Any) -> bool:
    device = device_of(model)
    return (
        any(each.element_size() < 4 for each in model.parameters())
        or torch.is_autocast_enabled(device.type)
        or uses_tf32(device)
        or bool(quantised_layers(model))
    )
