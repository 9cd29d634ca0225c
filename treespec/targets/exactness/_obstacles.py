"""What rules out trees, or all drafts, and can be seen without running the model."""

from bisect import bisect_left
from typing import Any

from transformers import DynamicCache, StaticCache, StaticLayer

from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, is_plain, is_recurrent, layer_windows
from treespec.targets._hooks import activation_settings, muted, users_hooks
from treespec.targets._models import (
    TOKEN_TYPES,
    UNBOUNDED,
    Obstacle,
    expert_capacity,
    masks_windows,
    position_limit,
    text_config,
)
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of
from treespec.targets._wrappers import has_own_inputs
from treespec.targets.exactness._quantised import has_observers, mixes_rows, quantised_layers

FURTHEST_ASKED = 2**20  # tokens ahead


def check_drafts(call: PlainSteps, row_hooks: bool) -> None:
    """Before the prefill: that a row's logits can depend on its own path alone."""
    model = call.model
    if not row_hooks and (hooks := users_hooks(model)):
        raise Obstacle(
            f"a hook on {hooks[0] or 'the model'} would see drafted rows. If your hooks treat "
            "all rows of a pass alike, pass row_hooks=True"
        )
    if expert_capacity(model) == 1:
        raise Obstacle("its experts drop rows past a capacity, which drafts would use up")
    if has_observers(model):
        raise Obstacle("its fake quantisation would take its scales from drafted rows too")
    if name := _layer_that_mixes_rows(model):
        raise Obstacle(f"the quantisation of {name} scales all rows of a pass together")
    if not _transformers.has_default_cache(model):
        raise Obstacle("its cache is of a kind of its own")
    if call.uncached and _cache_changes_text(call):
        raise Obstacle("use_cache=False may change its text")


def _layer_that_mixes_rows(model: Any) -> str:
    layers, faults = quantised_layers(model), record_of(model).faults
    setup = tuple(
        (id(each), id(getattr(each, "_parameters", {}).get("weight"))) for each in layers.values()
    )
    if setup not in faults:
        with muted(model):
            faults[setup] = next(
                (name for name, each in layers.items() if mixes_rows(model, each)), ""
            )
    return faults[setup]


def _cache_changes_text(call: PlainSteps) -> bool:
    """With no cache, an indexer breaks ties in another way, and new tokens may join an image."""
    types = (call.inputs.get(name) for name in TOKEN_TYPES)
    return (
        call.cache is not None
        or bool(activation_settings(call.model))
        or not all(map(is_plain, DynamicCache(config=call.model.config).layers))
        or any(each is not None and each[:, -1].any() for each in types)
    )


def check_trees(model: Any, cache: Any, has_positions: bool) -> None:
    config, layers = text_config(model), cache_layers(cache)
    kinds = set(getattr(config, "layer_types", None) or ())
    if model.config.is_encoder_decoder:
        raise Obstacle("it is an encoder-decoder model")
    if type(cache) not in (DynamicCache, StaticCache):
        raise Obstacle(f"its cache is of type {type(cache).__name__}")
    if others := [type(each).__name__ for each in layers if not is_plain(each)]:
        raise Obstacle(f"its attention is sparse or of another kind, with a {others[0]}")
    if any(is_recurrent(each) and each.record_past for each in layers):
        raise Obstacle("its recurrent layers record their past")
    if not has_positions and not (layers and all(cache.is_linear)):
        raise Obstacle("its forward names no position_ids, so siblings cannot share a position")
    if expert_capacity(model) < UNBOUNDED:
        raise Obstacle("its experts drop rows past a capacity")
    if getattr(config, "alibi", False):
        raise Obstacle("ALiBi counts rows, not positions")
    if "local" in getattr(config, "attention_layers", ()):
        raise Obstacle("its local attention counts rows, not positions")
    if {"chunked_attention", "sliding_attention"} <= kinds:
        raise Obstacle("its attention has both chunks and windows")
    if _transformers.has_own_update(model):
        raise Obstacle("it carries inputs of its own from step to step")
    is_foreign = not type(model).__module__.startswith("transformers.")
    if is_foreign and unseen_windows(model, cache):
        raise Obstacle("it may have a window that its cache does not show")


def unseen_windows(model: Any, cache: Any) -> list[int]:
    """Those in the config that neither its layer types nor the cache account for."""
    config = text_config(model)
    names = ["window_size"] + ["sliding_window"] * (not getattr(config, "layer_types", None))
    found = {each for name in names if type(each := getattr(config, name, None)) is int}
    return sorted(found - set(layer_windows(model, cache)))


def check_chains(model: Any, cache: Any) -> None:
    layers = cache_layers(cache)
    if type(getattr(cache, "self_attention_cache", cache)) is not DynamicCache:
        raise Obstacle(f"rejected rows cannot be taken out of its {type(cache).__name__}")
    for layer in layers:
        if type(layer).__module__ != DynamicCache.__module__:
            raise Obstacle(f"its cache has layers of a kind of their own, {type(layer).__name__}")
        if isinstance(layer, StaticLayer) or not getattr(layer, "is_croppable", True):
            raise Obstacle(f"this transformers cannot take rows out of a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Obstacle("its cache records its past, which taking rows out would cut short")
    if any(cache.is_sliding) and not masks_windows(model):
        raise Obstacle("its cache has a window that its mask lacks")


def tokens_with_drafts(steps: PlainSteps, most: int) -> tuple[int, str]:
    """How many of the next `most` tokens may share their passes with drafts, and why no more.

    After them the model acts in another way, so it must be asked again.
    """
    model, limits = steps.model, [(most, "")]
    furthest = int(steps.last_positions().max()) + 1  # of the next tokens
    for kind, switch in rope_switches(model):
        if kind != "longrope" or furthest < switch:
            limits.append((switch - furthest, f"its {kind} RoPE changes at position {switch}"))
    if keep := getattr(text_config(model), "keep_window_size", None):
        limits.append((keep - steps.slots(), f"it picks among its keys once it has {keep}"))
    if has_own_inputs(model):

        def starts_anew(ahead: int) -> bool:
            return not steps.next_inputs(ahead)[1]

        asked = range(min(max(1, most), FURTHEST_ASKED))
        if starts_anew(0) or starts_anew(asked[-1]):
            count = 0 if starts_anew(0) else bisect_left(asked, True, key=starts_anew)
            limits.append((count, "it reads its whole text again"))
    count, reason = min(limits)
    return (max(0, count), reason) if reason else (UNBOUNDED, "")


def rope_switches(model: Any) -> list[tuple[str, int]]:
    """Some rotary embeddings change with the furthest position in a pass, which drafts move.

    Long RoPE does so once, and dynamic RoPE at every position from there on.
    """
    parameters = getattr(text_config(model), "rope_parameters", None) or {}
    switches, limit = [], position_limit(model)
    for rope in [parameters, *(each for each in parameters.values() if isinstance(each, dict))]:
        if "dynamic" in (kind := rope.get("rope_type", "")):
            switches.append((kind, limit))
        elif kind == "longrope":
            switches.append((kind, rope.get("original_max_position_embeddings", limit)))
    return switches
