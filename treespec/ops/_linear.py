"""The CPU's product, for a model of one's own."""

import torch
from torch import Tensor
from torch.nn import functional

from treespec.cpu import _kernels
from treespec.ops._operators import check_meta, operator, tensor


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``inputs @ weight.T + bias``, for ``[..., K]``, ``[M, K]`` and ``[M]``, with no gradient.

    On an x86-64 CPU, in float32, bfloat16 or float16, it runs a kernel that reads the weights once
    for all of a tree's rows, and gives a row the same bits however many others there are. Every
    other case goes to `torch.nn.functional.linear`.
    """
    # A pass makes hundreds of these calls, so the usual one skips torch's dispatch and the checks
    # below. The kernel itself declines whatever those checks would refuse.
    if not torch.compiler.is_compiling() and _kernels.can_replace_torch():
        product = _kernels.multiply(inputs, weight, bias)
        if product is not None:
            return product
    given = {"inputs": inputs, "weight": weight} | ({} if bias is None else {"bias": bias})
    given = {name: tensor(each, name) for name, each in given.items()}
    _check(given)
    run = _linear if inputs.is_cpu else functional.linear
    result: Tensor = run(given["inputs"], given["weight"], given.get("bias"))
    return result


@operator(
    "linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor",
    lambda inputs, weight, _: inputs.new_empty(*inputs.shape[:-1], len(weight)),
)
def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _kernels.multiply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias) if product is None else product


def _check(given: dict[str, Tensor]) -> None:
    check_meta(given)
    inputs, weight = given["inputs"], given["weight"]
    if not inputs.is_floating_point():
        raise TypeError(f"inputs must be floats, got {inputs.dtype}")
    for name, each in given.items():
        if each.dtype != inputs.dtype:
            raise TypeError(f"{name} must be {inputs.dtype} like inputs, got {each.dtype}")
        if each.device != inputs.device:
            raise ValueError(f"{name} must be on {inputs.device} like inputs, got {each.device}")
    if weight.ndim != 2 or inputs.ndim == 0 or inputs.shape[-1] != weight.shape[1]:
        raise ValueError(
            "inputs must be [..., K] and weight [M, K], "
            f"got {tuple(inputs.shape)} and {tuple(weight.shape)}"
        )
    if "bias" in given and given["bias"].shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({len(weight)},), got {tuple(given['bias'].shape)}")
