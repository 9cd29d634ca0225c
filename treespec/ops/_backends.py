"""The attention operator, and which implementation runs it."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from treespec.cpu import _kernels
from treespec.ops import _folded
from treespec.ops._layout import Layout, Scoring

MAX_HEAD_DIM = 512  # that of Gemma 4's global layers
TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Whether the Triton kernel agreed with the torch operations, for each variant of the kernel. The
# key holds everything that selects a compiled variant.
_verdicts: dict[tuple[Any, ...], bool] = {}


class MissingKernelError(RuntimeError):
    """The Triton kernel is unavailable, and a CUDA graph cannot capture the torch fallback."""


def is_fast_on(device: torch.device) -> bool:
    """Whether tree attention is fast on this device: a CPU, or an NVIDIA GPU with Triton.

    On other devices the operator waits for the lengths to reach the host, and then loops over the
    requests.
    """
    has_triton = device.type == "cuda" and not torch.version.hip and find_spec("triton")
    return device.type == "cpu" or bool(has_triton)


def attend(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Attention of packed ``[R, H, D]`` queries over a ``[B, KV, slots, D]`` KV cache.

    Returns ``[R, H, D]``.
    """
    out: Tensor = torch.ops.treespec._attend.default(query, keys, values, *layout, *scoring)
    return out


torch.library.define(
    "treespec::_attend",
    "(Tensor query, Tensor keys, Tensor values, Tensor starts, Tensor past, Tensor first, "
    "Tensor depths, Tensor tree_mask, Tensor? key_mask, int? window, "
    "float scale, float? softcap, Tensor? sinks) -> Tensor",
)


def _fake(query: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[-1])


def _run(query: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    query, keys, values = (
        x if x.stride(-1) == 1 else x.contiguous() for x in (query, keys, values)
    )
    arguments = query, keys, values, Layout(*rest[:-3]), Scoring(*rest[-3:])
    if not query.is_cuda:
        out = _kernels.attend(query.transpose(0, 1)[None], *arguments[1:])
        return _folded.attend(*arguments) if out is None else out[0]
    with torch.cuda.device(query.device):
        if is_fast_on(query.device) and triton_agrees(*arguments):
            from treespec.ops import _triton

            return _triton.attend(*arguments)
        if torch.cuda.is_current_stream_capturing():
            raise MissingKernelError(
                "tree attention cannot be captured in a CUDA graph without its Triton kernel, "
                "because the fallback waits for the device"
            )
        return _folded.attend(*arguments)


torch.library.impl("treespec::_attend", "default", _run)
torch.library.register_fake("treespec::_attend", _fake)


def triton_agrees(
    query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring
) -> bool:
    """Whether the Triton kernel supports these arguments and matches the torch operations.

    Each variant of the kernel is compared once, on its first call.
    """
    if query.dtype not in TRITON_DTYPES or max(keys.shape[-1], values.shape[-1]) > MAX_HEAD_DIM:
        return False
    switches = layout.window, layout.key_mask, scoring.softcap, scoring.sinks
    kind = (
        query.device,
        query.dtype,
        query.shape[1:],
        values.shape[1::2],
        layout.tree_mask.shape[2] > 1,
    )
    key = *kind, *(each is None for each in switches)
    if key not in _verdicts:
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("tree attention must run once before a CUDA graph captures it")
        problem = _problem_with_triton(query, keys, values, layout, scoring)
        _verdicts[key] = not problem
        if problem:
            message = f"tree attention uses slower torch operations, as its Triton kernel {problem}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _verdicts[key]


def _problem_with_triton(
    query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring
) -> str | None:
    # Compute the reference in float32, so that it adds no half-precision rounding of its own.
    key_mask = None if layout.key_mask is None else layout.key_mask.float()
    wide = layout._replace(tree_mask=layout.tree_mask.float(), key_mask=key_mask)
    expected = _folded.attend(query.float(), keys.float(), values.float(), wide, scoring)
    try:
        from treespec.ops import _triton

        found = _triton.attend(query, keys, values, layout, scoring)
    except Exception as error:  # Compilers fail in many ways.
        return f"failed ({type(error).__name__}: {error})"
    gap, size = (found - expected).nan_to_num(nan=torch.inf).norm(), expected.norm()
    bound = max(1e-3, 4 * torch.finfo(query.dtype).eps)
    return f"differs from them by {gap / size:.2%}" if gap > bound * size else None
