"""Telling whether a model is still the one that a graph or a cached prefix was made with."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from treespec.targets import _transformers
from treespec.targets._models import device_of
from treespec.targets._verdict import Verdict, verdict_on

SCALARS = bool, int, float, str


def fingerprint(model: Any, verdict: Verdict | None = None) -> Hashable:
    """Returns a key for everything that decides which kernels a pass runs, on which addresses.

    It covers the model's modules, their code, settings and hooks, the active adapters, and each
    weight's address. The weights' values are left to `checksum`.
    """
    kind = device_of(model).type if hasattr(model, "device") else "cpu"
    parts: list[Any] = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)]
    parts += *torch_module._global_forward_pre_hooks, None, *torch_module._global_forward_hooks
    parts += settings_of(model), (verdict or verdict_on(model)).key
    for module in model.modules():
        attributes = vars(module)
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        parts += type(module), id(attributes.get("forward"))
        parts += [id(each) for each in hooks if not _transformers.captures_outputs(each)]
        tensors = *module._parameters.values(), *_steady_buffers(module)
        parts += [(_address(t), t.dtype, t.shape) for t in tensors if t is not None]
    return tuple(parts)


def _steady_buffers(module: Any) -> list[Tensor]:
    """Leaves out the frequencies that long RoPE swaps at every pass, by that pass's positions."""
    swapped = "inv_freq" if vars(module).get("rope_type") == "longrope" else None
    return [each for name, each in module._buffers.items() if name != swapped and each is not None]


def settings_of(model: Any) -> Hashable:
    """Returns a key for the model's config, and for its modules' plain attributes."""
    parts: list[Any] = []
    if hasattr(model, "config"):
        parts.append(repr(vars(model.config.get_text_config(decoder=True))))
    for module in model.modules():
        parts.append(None)
        parts += [repr(each) for name, each in vars(module).items() if _is_setting(name, each)]
    return tuple(parts)


def _is_setting(name: str, value: Any) -> bool:
    """Whether a module's attribute is a setting: a scalar, or a list or dict of scalars.

    Examples are PEFT's lists of active and merged adapters, and their scales.
    """
    if type(value) in (list, dict) and value:
        return all(
            type(each) in SCALARS for each in (value.values() if type(value) is dict else value)
        )
    return type(value) in SCALARS and name != _transformers.HOOKS_INSTALLED


def _is_plain(tensor: Tensor) -> bool:
    return not (tensor.is_meta or hasattr(tensor, "__tensor_flatten__") or tensor.is_quantized)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if _is_plain(tensor) else id(tensor)


def checksum(model: Any) -> tuple[int, ...]:
    """Returns a checksum of each weight's bits. It takes about as long as one forward pass.

    A tensor's version counter would miss fused optimizers and edits through `.data`, so it is used
    only for weights whose bits cannot be read directly.
    """
    sums, device = [], device_of(model)
    buffers = [each for module in model.modules() for each in _steady_buffers(module)]
    for weight in (*model.parameters(), *buffers):
        if _is_plain(weight) and weight.numel():
            rows = (
                weight.detach()
                .as_subclass(Tensor)
                .reshape(len(weight) if weight.ndim > 1 else 1, -1)
            )
            data = rows.contiguous().view(torch.uint8)
            is_aligned = not (data.shape[1] % 8 or data.storage_offset() % 8)
            by_row = (data.view(torch.int64) if is_aligned else data).sum(1)
            # Each row gets a different odd factor, so that reordering rows changes the sum.
            factors = torch.arange(1, 2 * len(by_row), 2, device=by_row.device)
            sums.append((by_row * factors).sum().to(device))
        else:
            sums.append(
                torch.full((), 0 if weight.is_inference() else weight._version, device=device)
            )
    return tuple(torch.stack(sums).tolist())
