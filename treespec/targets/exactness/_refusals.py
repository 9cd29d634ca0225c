"""Refusing, before any work, what tree decoding cannot do exactly."""

from typing import Any, NoReturn

from transformers import DynamicCache, EncoderDecoderCache, StaticCache, StaticLayer

from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, is_plain, layer_windows
from treespec.targets._models import text_config
from treespec.targets._plain import PlainSteps

PLAIN_CACHES_ONLY = "it can roll back only a plain DynamicCache or StaticCache, so use one of those"
USE_GENERATE = "so use model.generate for this"
REFUSED_OPTIONS = {
    "output_attentions": f"a tree's attentions are not those of plain decoding, {USE_GENERATE}",
    "output_hidden_states": f"it keeps no hidden states, {USE_GENERATE}",
    "prompt_lookup_num_tokens": "its own drafter looks up the prompt, so leave this out",
    "assistant_early_exit": "choose how to draft with drafter= or assistant_model= instead",
    "assistant_ensemble_weight": f"that changes the model's distribution, {USE_GENERATE}",
    "speculation_type": "it detects the type of a draft head, so leave this out",
    "use_mtp": 'to draft with the MTP layers, pass drafter="mtp" instead',
}


class Refusal(ValueError):
    """Raised before any token is generated, for a call that plain decoding can still serve."""


def refuse(what: str, reason: str) -> NoReturn:
    raise Refusal(f"tree decoding cannot take {what}: {reason}")


def check_model(model: Any) -> None:
    if not hasattr(model, "generation_config"):
        raise TypeError(f"model must be one with a generate method, got {type(model).__name__}")
    if hasattr(type(model), "prepare_inputs_for_generation") and _transformers.has_own_loop(model):
        refuse(type(model).__name__, f"it has a decoding loop of its own, {USE_GENERATE}")
    if (name := _transformers.attention_name(text_config(model))) not in ("sdpa", "eager"):
        refuse(
            f"attn_implementation={name!r}",
            'a tree needs a custom attention mask, so load the model with "sdpa" or "eager"',
        )


def check_call(call: PlainSteps, max_length: int) -> None:
    options = call.config
    if (mode := options.get_generation_mode().value) not in (
        "greedy_search",
        "sample",
        "assisted_generation",
    ):
        refuse(mode.replace("_", " "), f"it decodes greedily or by sampling, {USE_GENERATE}")
    for option, reason in REFUSED_OPTIONS.items():
        if getattr(options, option, None) or call.inputs.get(option):
            refuse(option, reason)
    check_cache_name(options.cache_implementation)
    if call.cache is not None and _transformers.has_default_cache(call.model):
        # A caller may leave the cached tokens out of `input_ids`, but not out of the mask.
        prompt = call.text.shape[1]
        cached = _transformers.dropped_mask_length(options) or prompt
        cached = cached if call.mask is None else call.mask.shape[-1]
        _check_cache(call.model, call.cache, cached + max_length - prompt - 1)


def check_cache_name(name: str | None) -> None:
    """Refuses a `cache_implementation` by its name, since building that cache may itself fail."""
    if name == "paged":
        refuse("a paged cache", PLAIN_CACHES_ONLY)
    if str(name).startswith("offloaded"):
        refuse("an offloaded cache", PLAIN_CACHES_ONLY)


def _check_cache(model: Any, cache: Any, slots: int) -> None:
    if type(cache) is EncoderDecoderCache:
        cache = cache.self_attention_cache
    if getattr(cache, "offloading", False):
        refuse("an offloaded cache", PLAIN_CACHES_ONLY)
    if type(cache) not in (DynamicCache, StaticCache):
        refuse(type(cache).__name__, PLAIN_CACHES_ONLY)
    others = {type(each).__name__ for each in cache.layers if not is_plain(each)}
    if others and type(cache) is DynamicCache:
        others -= {type(each).__name__ for each in DynamicCache(config=model.config).layers}
        if others:
            refuse(f"a cache with a {min(others)}", PLAIN_CACHES_ONLY)
    for layer, window in zip(cache_layers(cache), layer_windows(model, cache), strict=False):
        if isinstance(layer, StaticLayer) and layer.max_cache_len < min(slots, window or slots):
            refuse(f"a static cache of {layer.max_cache_len} slots", f"this call may need {slots}")
