"""What a model's config and modules say about it."""

import sys
from typing import Any

import torch

from treespec.decode._devices import HOST

UNBOUNDED = 2**62
WINDOW_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask"
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
PER_TOKEN = "attention_mask", "position_ids", *TOKEN_TYPES  # inputs with a value for each token


class Obstacle(Exception):
    """Its message says why a way of verifying would not be exact."""


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def position_limit(model: Any) -> int:
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    limits = (getattr(model.config.get_text_config(), name, None) for name in names)
    return next((each for each in limits if each and each > 0), UNBOUNDED)


def device_of(model: Any) -> torch.device:
    """Where its first layer runs. Offloaded weights say "meta", and accelerate's hooks know."""
    if model.device.type != "meta":
        return torch.device(model.device)
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((each for each in devices if each is not None), HOST))


def is_on_one_device(model: Any) -> bool:
    return {each.device for each in model.parameters()} == {device_of(model)}


def packages(model: Any) -> list[Any]:
    """The Python modules that define its layers."""
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    names = sorted({kind.__module__ for kind in kinds})
    return [sys.modules[name] for name in names if name in sys.modules]


def masks_windows(model: Any) -> bool:
    """Some models ignore a `sliding_window` in their config. Their caches do not."""
    return any(name in vars(each) for each in packages(model) for name in WINDOW_MASKS)


def is_compiled(model: Any) -> bool:
    """Whether torch.compile has the model's `forward`, or that of any of its modules."""
    return any(
        hasattr(vars(each).get("forward"), "_torchdynamo_orig_callable")
        or vars(each).get("_compiled_call_impl") is not None
        or "_orig_mod" in each._modules
        for each in model.modules()
    )


def uses_tf32(device: torch.device) -> bool:
    matmul = torch.backends.cuda.matmul  # torch 2.9 replaced the switch, and refuses a mix of both.
    precision = getattr(matmul, "fp32_precision", None)
    is_on = matmul.allow_tf32 if precision is None else precision == "tf32"
    return device.type == "cuda" and bool(is_on)


def weights_in_pass(model: Any) -> int:
    """The weights that a pass reads. Of an embedding it reads next to none."""
    layers = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    return sum(weight.numel() for each in layers for weight in each.parameters(recurse=False))


def expert_capacity(model: Any) -> int:
    """The most rows of a request that one pass can route with none of them dropped."""
    config = model.config
    if hasattr(config, "moe_eval_capacity_token_fraction"):  # a share of the whole batch's rows
        return (
            UNBOUNDED if config.moe_eval_capacity_token_fraction >= 1 and not model.training else 1
        )
    return max(1, getattr(config, "expert_capacity", None) or UNBOUNDED)
