"""Checks that rule out trees, or all drafts, without a forward pass of the model."""

from bisect import bisect_left
from typing import Any

from transformers import DynamicCache, StaticCache, StaticLayer

from treespec.decode._protocols import UNBOUNDED
from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, is_plain, is_recurrent, layer_windows
from treespec.targets._hooks import activation_settings, users_hooks, without_user_hooks
from treespec.targets._models import (
    TOKEN_TYPES,
    Obstacle,
    expert_capacity,
    masks_windows,
    rope_switches,
    text_config,
)
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of
from treespec.targets._wrappers import has_own_inputs
from treespec.targets.exactness._quantised import has_observers, mixes_rows, quantised_layers

MAX_LOOKAHEAD = 2**20  # how many tokens ahead `tokens_with_drafts` inspects the model's inputs


def check_drafts(call: PlainSteps, row_hooks: bool) -> None:
    """Raises `Obstacle` if any draft could change the call's results. It runs before the prefill.

    A row's logits must depend only on that row's own path.
    """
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
        raise Obstacle("it uses a custom kind of cache")
    if call.uncached and _cache_changes_text(call):
        raise Obstacle("use_cache=False may change its text")


def _layer_that_mixes_rows(model: Any) -> str:
    layers, probe_results = quantised_layers(model), record_of(model).probe_results
    setup = tuple(
        (id(each), id(getattr(each, "_parameters", {}).get("weight"))) for each in layers.values()
    )
    if setup not in probe_results:
        probe_results[setup] = next(
            (name for name, each in layers.items() if mixes_rows(model, without_user_hooks(each))),
            "",
        )
    return str(probe_results[setup])


def _cache_changes_text(call: PlainSteps) -> bool:
    """Whether adding a cache to a call with use_cache=False could change its text.

    For example, without a cache a sparse-attention indexer breaks ties differently, and new tokens
    may be treated as part of an image that ends the prompt.
    """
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
        raise Obstacle(f"its attention is sparse or non-standard (its cache has a {others[0]})")
    if any(is_recurrent(each) and each.record_past for each in layers):
        raise Obstacle("the recurrent layers of its cache have record_past set")
    if not has_positions and not (layers and all(cache.is_linear)):
        raise Obstacle("its forward takes no position_ids, so siblings cannot share a position")
    if expert_capacity(model) < UNBOUNDED:
        raise Obstacle("its experts drop rows past a capacity")
    if getattr(config, "alibi", False):
        raise Obstacle("its ALiBi bias goes by a row's index, not by its position")
    if "local" in getattr(config, "attention_layers", ()):
        raise Obstacle("its local attention goes by a row's index, not by its position")
    if {"chunked_attention", "sliding_attention"} <= kinds:
        raise Obstacle("its attention has both chunks and windows")
    if _transformers.has_own_update(model):
        raise Obstacle("it carries custom inputs from one step to the next")
    is_foreign = not type(model).__module__.startswith("transformers.")
    if is_foreign and unseen_windows(model, cache):
        raise Obstacle("its config names an attention window that its cache does not have")


def unseen_windows(model: Any, cache: Any) -> list[int]:
    """Returns the window sizes in the config that neither `layer_types` nor the cache explains."""
    config = text_config(model)
    names = ["window_size"] + ["sliding_window"] * (not getattr(config, "layer_types", None))
    found = {each for name in names if type(each := getattr(config, name, None)) is int}
    return sorted(found - set(layer_windows(model, cache)))


def check_chains(model: Any, cache: Any) -> None:
    layers = cache_layers(cache)
    if type(getattr(cache, "self_attention_cache", cache)) is not DynamicCache:
        raise Obstacle(f"its {type(cache).__name__} cannot roll back rejected tokens")
    for layer in layers:
        if type(layer).__module__ != DynamicCache.__module__:
            raise Obstacle(f"its cache has a custom kind of layer, {type(layer).__name__}")
        if isinstance(layer, StaticLayer) or not getattr(layer, "is_croppable", True):
            raise Obstacle(f"this version of transformers cannot crop a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Obstacle(
                "its cache has record_past set, and cropping would cut that record short"
            )
    if any(cache.is_sliding) and not masks_windows(model):
        raise Obstacle("its cache has a sliding window that its attention mask does not apply")


def tokens_with_drafts(steps: PlainSteps, most: int) -> tuple[int, str]:
    """Returns how many of the next `most` tokens can be decoded with drafts, and why no more.

    After those tokens the model's behaviour changes, so call this again there. If nothing changes
    within `most` tokens, the result is `UNBOUNDED` and an empty reason.
    """
    model, limits = steps.model, [(most, "")]
    furthest = int(steps.last_positions().max()) + 1  # the largest position of a next token
    for kind, switch in rope_switches(model):
        if kind != "longrope" or furthest < switch:
            limits.append((switch - furthest, f"its {kind} RoPE changes at position {switch}"))
    if keep := getattr(text_config(model), "keep_window_size", None):
        limits.append(
            (
                keep - steps.cached_length(),
                f"it attends to only some of its keys once it has {keep}",
            )
        )
    if steps.checked.stop < UNBOUNDED:
        reason = f"{steps.shortcuts.verdict} is not the library's own, and is checked no further"
        limits.append((steps.checked.stop - steps.cached_length(), reason))
    if has_own_inputs(model):

        def rereads_text(ahead: int) -> bool:
            return not steps.next_inputs(ahead)[1]

        asked = range(min(max(1, most), MAX_LOOKAHEAD))
        if rereads_text(0) or rereads_text(asked[-1]):
            count = 0 if rereads_text(0) else bisect_left(asked, True, key=rereads_text)
            limits.append((count, "it reads its whole text again"))
    count, reason = min(limits)
    return (max(0, count), reason) if reason else (UNBOUNDED, "")
