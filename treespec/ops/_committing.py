"""Keeps the accepted rows' values and KV cache entries. See the same functions in `treespec`."""

from typing import Any

import torch
from torch import Tensor

from treespec.core import _kv, _unpack
from treespec.ops._operators import (
    check_memory,
    checked_int,
    integers,
    operator,
    optional_int,
    tensor,
)
from treespec.ops._tree import Accepted, accepted_fields, copy_to_out, core_accepted

ACCEPTED = "Tensor rows, Tensor tokens, Tensor counts"


@operator(
    f"gather_path(Tensor values, {ACCEPTED}) -> Tensor",
    lambda values, *_: values.new_empty(values.shape),
)
def _gather_path(values: Tensor, *path: Tensor) -> Any:
    return _unpack.gather_path(values, core_accepted(*path))


def gather_path(values: Tensor, accepted: Accepted, *, out: Tensor | None = None) -> Tensor:
    """Gathers `values`, ``[..., N, *rest]``, along the accepted rows, with zeros past the end."""
    found: Tensor = _gather_path(tensor(values, "values"), *accepted_fields(accepted))
    return copy_to_out(found, out)


def _flattened(cache: Any) -> list[Tensor]:
    if isinstance(cache, list | tuple):
        return [each for part in cache for each in _flattened(part)]
    return [tensor(cache, "cache")]


def _cache(cache: Any) -> list[Tensor]:
    tensors = _flattened(cache)
    # Compiled code may copy the tensors before the core can check them.
    if torch.compiler.is_compiling():
        check_memory({"cache": tensors})
    return tensors


@operator(
    f"compact_kv(Tensor(a!)[] cache, {ACCEPTED}, Integers past, int axis, int? batch_axis) -> ()",
    lambda *_: None,
)
def _compact(
    cache: list[Tensor],
    rows: Tensor,
    tokens: Tensor,
    counts: Tensor,
    past: Any,
    axis: int,
    batch_axis: int | None,
) -> None:
    _kv.compact_kv(
        cache, core_accepted(rows, tokens, counts), past, axis=axis, batch_axis=batch_axis
    )


def compact_kv(
    cache: Any, accepted: Accepted, past: Any, *, axis: int = -2, batch_axis: int | None = None
) -> None:
    """Moves slot ``past + rows[i]`` to slot ``past + i``, in place, for each accepted row."""
    path = accepted_fields(accepted)
    axes = checked_int(axis, "axis"), optional_int(batch_axis, "batch_axis")
    _compact(_cache(cache), *path, *integers(past, "past", path[0]), *axes)


@operator(
    f"compact_paged_kv(Tensor(a!)[] cache, {ACCEPTED}, Tensor slots, int[] axes) -> ()",
    lambda *_: None,
)
def _compact_paged(
    cache: list[Tensor], rows: Tensor, tokens: Tensor, counts: Tensor, slots: Tensor, axes: Any
) -> None:
    axis = axes[0] if len(axes) == 1 else axes
    _kv.compact_paged_kv(cache, core_accepted(rows, tokens, counts), slots, axis=axis)


def compact_paged_kv(
    cache: Any, accepted: Accepted, slots: Tensor, *, axis: int | tuple[int, int] = 0
) -> None:
    """Moves slot ``slots[rows[i]]`` to slot ``slots[i]``, in place, for each accepted row."""
    axes = [
        checked_int(each, "axis") for each in (axis if isinstance(axis, tuple | list) else [axis])
    ]
    _compact_paged(_cache(cache), *accepted_fields(accepted), tensor(slots, "slots"), axes)
