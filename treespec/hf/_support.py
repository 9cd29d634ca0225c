"""Refusing, before any work, what tree decoding cannot do exactly."""

import inspect
from typing import Any, NoReturn

from transformers import DynamicCache, DynamicLayer, StaticCache, StaticLayer
from transformers.cache_utils import DynamicSlidingWindowLayer, StaticSlidingWindowLayer

from treespec.hf._target import position_limit
from treespec.modeling._cache import layer_windows

MODEL_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
PLAIN_LAYERS = {
    DynamicCache: (DynamicLayer, DynamicSlidingWindowLayer),
    StaticCache: (StaticLayer, StaticSlidingWindowLayer),
}
PLAIN_CACHES_ONLY = "it moves accepted rows within a plain DynamicCache or StaticCache"
LIBRARIES = "torch.", "transformers.", "accelerate."
REFUSED_OPTIONS = {
    "output_attentions": "a tree's attentions are not those of plain decoding",
    "output_hidden_states": "it keeps no hidden states",
    "prompt_lookup_num_tokens": "its own drafter looks up the prompt",
    "assistant_early_exit": "it drafts with drafter= or assistant_model=",
    "use_mtp": 'it drafts with those layers given drafter="mtp"',
}


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"tree decoding cannot take {what}: {reason}")


def unwrapped(model: Any) -> Any:
    """The model to which torch.compile's and PEFT's wrappers pass `generate` on."""
    model = getattr(model, "_orig_mod", model)
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        refuse("prompt learning", "its virtual tokens shift the positions")
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_foreign_hooks(model: Any) -> bool:
    """Hooks inside a model may count on one batch row a request, as PEFT's `adapter_names` do."""
    return any(
        not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(LIBRARIES)
        for module in model.modules()
        if module is not model
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


def check_model(model: Any) -> None:
    if not hasattr(model, "generation_config"):
        raise TypeError(f"model must be one with a generate method, got {type(model).__name__}")
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        refuse(name, "it is an encoder-decoder model")
    kinds = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if kinds or not model._supports_default_dynamic_cache():
        layers = ", ".join(sorted(kinds)) or "recurrent"
        refuse(name, f"its {layers} layers cannot follow a tree's branches")
    if getattr(config, "attention_chunk_size", None) or len({*layer_windows(model), None}) > 2:
        refuse(name, "its attention has chunks, or windows of several sizes")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        refuse(name, "its attention is not causal")
    if "local" in getattr(config, "attention_layers", ()):
        refuse(name, "its local attention counts rows, not positions")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        refuse(name, "it takes no position_ids, so siblings cannot share a position")
    if config._attn_implementation not in ("sdpa", "eager"):
        refuse(
            f"attn_implementation={config._attn_implementation!r}",
            'a tree needs a mask of its own, so load the model with "sdpa" or "eager"',
        )


def check_call(model: Any, options: Any, inputs: dict[str, Any], prompt_length: int) -> None:
    if (mode := options.get_generation_mode().value) not in (
        "greedy_search",
        "sample",
        "assisted_generation",
    ):
        refuse(mode.replace("_", " "), "it decodes greedily or by sampling")
    for option, reason in REFUSED_OPTIONS.items():
        if getattr(options, option, None) or inputs.get(option):
            refuse(option, reason)
    for name, value in inputs.items():
        if name not in MODEL_INPUTS and name not in REFUSED_OPTIONS and value is not None:
            refuse(name, "it gives the model tokens, positions and a mask, and nothing else")
    if inputs["position_ids"].ndim != 2:
        refuse(type(model).__name__, "its positions have more than one axis")
    cached = prompt_slots(options, inputs, prompt_length)
    check_cache(model, inputs.get("cache"), cached + options.max_length - prompt_length - 1)
    ends = inputs["position_ids"][:, -1].tolist()
    check_rope(model, min(ends) + 1, max(ends) + options.max_length - prompt_length - 1)


def prompt_slots(options: Any, inputs: dict[str, Any], prompt_length: int) -> int:
    """With the cached tokens, which a caller may leave out of `input_ids`, but not of the mask."""
    if (mask := inputs.get("attention_mask")) is not None:
        return int(mask.shape[-1])
    return int(
        getattr(options, "_mask_length", None) or prompt_length
    )  # A mask of ones is dropped.


def check_cache(model: Any, cache: Any, slots: int) -> None:
    if cache is None:
        return
    plain = PLAIN_LAYERS.get(type(cache))
    if not plain or cache.offloading or any(type(layer) not in plain for layer in cache.layers):
        kind = "an offloaded cache" if getattr(cache, "offloading", False) else type(cache).__name__
        refuse(kind, PLAIN_CACHES_ONLY)
    for layer, window in zip(cache.layers, layer_windows(model), strict=False):
        if isinstance(layer, StaticLayer) and layer.max_cache_len < min(slots, window or slots):
            refuse(f"a static cache of {layer.max_cache_len} slots", f"this call may need {slots}")


def check_rope(model: Any, first: int, last: int) -> None:
    """Some rotary embeddings change with the furthest position in a pass. Drafts move that, and so
    do requests that leave a batch. The passes take positions from `first` to `last`.
    """
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for rope in [parameters, *(each for each in parameters.values() if isinstance(each, dict))]:
        kind = rope.get("rope_type", "")
        switch = rope.get("original_max_position_embeddings", position_limit(model))
        if ("dynamic" in kind and last >= position_limit(model)) or (
            kind == "longrope" and first < switch <= last
        ):
            refuse(f"{kind} RoPE at positions {first}..{last}", "its frequencies change among them")
