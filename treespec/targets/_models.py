"""What a model's config and modules say about it."""

import sys
from typing import Any

import torch

from treespec.decode._devices import HOST
from treespec.decode._protocols import UNBOUNDED

WINDOW_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask"
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
PER_TOKEN = "attention_mask", "position_ids", *TOKEN_TYPES  # inputs with a value for each token


class Obstacle(Exception):
    """Raised when a verification method would not be exact. The message says why."""


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def position_limit(model: Any) -> int:
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    limits = (getattr(model.config.get_text_config(), name, None) for name in names)
    return next((each for each in limits if each and each > 0), UNBOUNDED)


def device_of(model: Any) -> torch.device:
    """Returns the device on which the model's first layer runs.

    Offloaded weights report "meta", so their device is read from accelerate's hooks.
    """
    if model.device.type != "meta":
        return torch.device(model.device)
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((each for each in devices if each is not None), HOST))


def is_on_one_device(model: Any) -> bool:
    return {each.device for each in model.parameters()} == {device_of(model)}


def packages(model: Any) -> list[Any]:
    """Returns the Python modules that define the classes of the model's layers."""
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    names = sorted({kind.__module__ for kind in kinds})
    return [sys.modules[name] for name in names if name in sys.modules]


def masks_windows(model: Any) -> bool:
    """Whether the model's code builds sliding-window or chunked masks.

    Some models ignore the `sliding_window` in their config, though their default cache applies it.
    """
    return any(name in vars(each) for each in packages(model) for name in WINDOW_MASKS)


def is_compiled(model: Any) -> bool:
    """Whether the model, or any of its modules, has been compiled with torch.compile."""
    return any(
        hasattr(vars(each).get("forward"), "_torchdynamo_orig_callable")
        or vars(each).get("_compiled_call_impl") is not None
        or "_orig_mod" in each._modules
        for each in model.modules()
    )


def uses_tf32(device: torch.device) -> bool:
    # torch 2.9 replaced `allow_tf32` with `fp32_precision`, and raises if the two are mixed.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    is_on = matmul.allow_tf32 if precision is None else precision == "tf32"
    return device.type == "cuda" and bool(is_on)


def expert_capacity(model: Any) -> int:
    """Returns the most rows per request that a pass can route without an expert dropping any."""
    config = model.config
    # This kind of capacity is a share of all the rows in the batch.
    if hasattr(config, "moe_eval_capacity_token_fraction"):
        return (
            UNBOUNDED if config.moe_eval_capacity_token_fraction >= 1 and not model.training else 1
        )
    return max(1, getattr(config, "expert_capacity", None) or UNBOUNDED)


def rope_switches(model: Any) -> list[tuple[str, int]]:
    """Returns (RoPE type, position) for each rotary embedding whose frequencies change mid-text.

    Such frequencies depend on the largest position in a pass, which drafts increase. Long RoPE
    changes once, at that position. Dynamic RoPE changes at every position from there on.
    """
    parameters = getattr(text_config(model), "rope_parameters", None) or {}
    switches, limit = [], position_limit(model)
    for rope in [parameters, *(each for each in parameters.values() if isinstance(each, dict))]:
        if "dynamic" in (kind := rope.get("rope_type", "")):
            switches.append((kind, limit))
        elif kind == "longrope":
            switches.append((kind, rope.get("original_max_position_embeddings", limit)))
    return switches
