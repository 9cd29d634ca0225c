"""Ways to multiply a few contiguous float32 rows by a linear layer's matrix, ``[out, in]``."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from treespec.core import _linear

Product = Callable[[Tensor], Tensor]


def fastest_product(matrix: Tensor) -> Product:
    if _linear.PANEL_COLUMNS and _torchs_threads():
        return by_panels(matrix, _linear.PANEL_COLUMNS)
    try:
        return by_onednn(matrix)
    except (AttributeError, RuntimeError):  # Its operations are private, and may be absent.
        return transposed(matrix)


def by_panels(matrix: Tensor, columns: int) -> Product:
    size, depth = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, -size % columns))
    panels = padded.unflatten(0, (-1, columns)).mT.contiguous()
    shape, width, parallel = tuple(panels.shape), len(padded), _torchs_threads()

    def product(inputs: Tensor) -> Tensor:
        outputs = inputs.new_empty((*inputs.shape[:-1], width))
        _linear.multiply(
            inputs.data_ptr(),
            inputs.numel() // depth,
            panels.data_ptr(),
            shape,
            outputs.data_ptr(),
            parallel,
            torch.get_num_threads(),
        )
        return outputs if width == size else outputs[..., :size].contiguous()

    return product


def by_onednn(matrix: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous())

    def product(inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")
        return outputs

    product(matrix.new_zeros(1, matrix.shape[1]))
    return product


def transposed(matrix: Tensor) -> Product:
    """Needs no copy of the weights."""
    return lambda x: (matrix @ x.view(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)


@cache
def _torchs_threads() -> int:
    """The entry to torch's own OpenMP pool, or 0. A second pool would fight it for the cores."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0 if entry else 0
