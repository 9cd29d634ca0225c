"""Stand-ins for stock norms and rotary embeddings, which torch runs as many small operations."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from treespec.cpu import _kernels
from treespec.targets._stock import is_unchanged

ROTATION = "apply_rotary_pos_emb"
EPSILONS = "variance_epsilon", "eps"  # the names that a norm may have for it


class _Norm(NamedTuple):
    offset: float = 0  # is added to the weight
    rounds_first: bool = False  # before the weight is applied
    may_lack_weight: bool = False  # Its attribute `with_scale` says so.


def fused_norm(module: Any) -> dict[str, Any]:
    """Changes the twin of a stock RMS norm to run in one or two kernels."""
    kind = _norm_kind(module.__class__)
    if kind is None or "forward" in vars(module):
        return {}
    epsilon = next((each for each in EPSILONS if each in vars(module)), None)
    if epsilon is None:
        return {}

    def forward(norm: Any, *inputs: Any, **options: Any) -> Any:
        result = None
        if len(inputs) == 1 and not options:
            (x,), is_weighted = inputs, not kind.may_lack_weight or norm.with_scale
            weight = norm.weight if is_weighted else _ones(x.shape[-1], x.dtype)
            if kind.rounds_first and x.is_cuda:
                result = _normalise_on_card(x, weight, getattr(norm, epsilon))
            elif _kernels.can_replace_torch():
                result = _kernels.rms_norm(x, weight, getattr(norm, epsilon), kind.offset)
        return type(norm).forward(norm, *inputs, **options) if result is None else result

    return {"forward": forward}


@cache
def _ones(size: int, dtype: torch.dtype) -> Tensor:
    return torch.ones(size, dtype=dtype, device="cpu")


def _normalise_on_card(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    """The weight is applied apart, since the model rounds before it does so."""
    if type(x) is not Tensor or x.dtype == torch.float64 or torch.is_autocast_enabled():
        return None
    return weight * torch.rms_norm(x, x.shape[-1:], None, epsilon)


@cache
def _norm_kind(kind: type) -> _Norm | None:
    """transformers copies a layer's code into each family that uses it, so `issubclass` fails."""

    def code(owner: type, name: str) -> Any:
        found = getattr(vars(owner).get(name), "__code__", None)
        return (
            found and is_unchanged(owner, name) and (found.co_code, found.co_names, found.co_consts)
        )

    for reference, methods, result in (
        (LlamaRMSNorm, ["forward"], _Norm(rounds_first=True)),
        (GemmaRMSNorm, ["forward", "_norm"], _Norm(offset=1)),
        (Gemma4RMSNorm, ["forward", "_norm"], _Norm(may_lack_weight=True)),
    ):
        if all(code(kind, name) and code(kind, name) == code(reference, name) for name in methods):
            return result
    return None


def fused_rotation(names: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Returns a stand-in for the RoPE among a stock file's global `names`, if it fits."""
    replaced = names.get(ROTATION)
    if replaced is None or not _rotates_halves(replaced):
        return {}

    def rotate(*inputs: Any, **options: Any) -> Any:
        if len(inputs) == 4 and not options and _kernels.can_replace_torch():
            query, key, *angles = inputs
            if [each.ndim for each in inputs] == [4, 4, 3, 3]:
                angles = [each[:, None] for each in angles] if len(angles[0]) > 1 else angles
                rotated = _kernels.rotate(query, *angles), _kernels.rotate(key, *angles)
                if rotated[0] is not None and rotated[1] is not None:
                    return rotated
        return replaced(*inputs, **options)

    return {ROTATION: rotate}


@cache
def _rotates_halves(function: Any) -> bool:
    """Whether a family's RoPE pairs a head's two halves, as the kernel does, and not neighbours."""
    values = torch.arange(4 * 3 * 8, dtype=torch.float32, device="cpu").sin().view(4, 1, 3, 8)
    query, key, cosines, sines = values[0][None], values[1][None], values[2], values[3]
    # With the `kernels` package installed, `function` is a module, which would fire global hooks.
    call = function if isinstance(function, FunctionType) else function.forward
    try:
        expected = [_kernels.rotate(each, cosines, sines) for each in (query, key)]
        torch.testing.assert_close(list(call(query, key, cosines, sines)), expected)
    except Exception:  # The function takes other arguments, or gives other results.
        return False
    return True
