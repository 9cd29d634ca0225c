"""What a tree's rows need besides their tokens, read from what a plain step would be given."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treespec.hf._obstacles import TOKEN_TYPES, Obstacle
from treespec.hf._plain import PlainSteps

OURS = "input_ids", "position_ids", "attention_mask", "use_cache", "logits_to_keep"
# These describe the prompt's images or sounds, which only the prefill reads.
MEDIA = re.compile("image|video|pixel|patch|grid|spatial|audio|feature")


@dataclass(frozen=True)
class RowInputs:
    shifts: Tensor  # [B], or [axes, B]: a position less its slot
    mask: Tensor | None = None  # [B, slots]: 0 at the cache's padding
    by_request: dict[str, Tensor] = field(default_factory=dict)  # [B] each, for all of its rows
    constants: dict[str, Any] = field(default_factory=dict)


def takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def read_row_inputs(steps: PlainSteps) -> RowInputs:
    (given, _), slots, batch = steps.next_inputs(), steps.slots(), len(steps.text)
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if mask is not None and getattr(mask, "shape", None) != (batch, slots + 1):
        raise Obstacle("its attention mask does not cover its cache")
    if positions is None:  # A model then counts slots, as the probe checks.
        shifts = torch.zeros(batch, dtype=torch.long)
    else:
        shifts = (positions[..., -1].long() - slots).expand(*positions.shape[:-2], batch)
    inputs = RowInputs(shifts, None if mask is None else mask[:, :-1])
    for name, value in given.items():
        if value is None or name in OURS or name == steps.keyword:
            continue
        if name in TOKEN_TYPES:
            inputs.by_request[name] = value[:, -1]
        elif isinstance(value, int | float | str) or MEDIA.search(name):
            inputs.constants[name] = value
        elif not (isinstance(value, dict) and not value):
            raise Obstacle(f"each of its steps takes {name}")
    return inputs
