"""Registering the core's functions as torch operators."""

import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# In a schema these stand for a value that is one number, or a tensor with one for each request.
PER_REQUEST = {"Integers": "SymInt", "Reals": "float"}


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes the function ``torch.ops.treespec``'s operator of that schema, and returns that.

    An operator's argument has one type. So a per-request value goes in as the two arguments that
    `integers` or `reals` gives, and the function and its `fake` get back whichever one is in use.
    """
    name, arguments = re.split("[()]", re.sub(r"\(a!\)", "", schema))[:2]
    is_pair = [each.split()[0] in PER_REQUEST for each in arguments.split(",")]
    for kind, number in PER_REQUEST.items():
        schema = re.sub(rf"{kind} (\w+)", rf"Tensor? \1, {number} \1_number", schema)

    def joining(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*given: Any) -> Any:
            values, rest = [], iter(given)
            for pair in is_pair:
                value, number = next(rest), next(rest) if pair else None
                values.append(number if value is None else value)
            return function(*values)

        return run

    def register(function: Callable[..., Any]) -> Any:
        torch.library.define(
            f"treespec::{name}", schema.removeprefix(name), tags=[torch.Tag.pt2_compliant_tag]
        )
        torch.library.impl(f"treespec::{name}", "default", joining(function))
        torch.library.register_fake(f"treespec::{name}", joining(fake))
        return getattr(torch.ops.treespec, name).default

    return register


def tensor(value: Any, name: str) -> Tensor:
    """The core has no gradients."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")
    return value.detach() if value.requires_grad else value


def whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not -(2**63) <= value < 2**63:  # type: ignore[operator]
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value  # type: ignore[return-value]


def optional(value: Any, name: str) -> int | None:
    return None if value is None else whole(value, name)


def integers(value: Any, name: str, like: Tensor) -> tuple[Tensor | None, int]:
    if isinstance(value, list | tuple):
        value = torch.tensor(value, device=like.device)
    return (value, 0) if isinstance(value, Tensor) else (None, whole(value, name))


def reals(value: Any, name: str, like: Tensor) -> tuple[Tensor | None, float]:
    if isinstance(value, list | tuple):
        value = torch.tensor(value, device=like.device)
    if isinstance(value, Tensor):
        return tensor(value, name), 0.0
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return None, float(value)
