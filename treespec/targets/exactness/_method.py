"""Choosing the best exact way to verify: trees, else chains, else one row a pass."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from treespec.ops._backends import is_fast_on
from treespec.targets import _transformers
from treespec.targets._attention import Attention, OwnAttention, TreeAttention
from treespec.targets._cache import cache_layers, is_recurrent, layer_windows, new_cache
from treespec.targets._hooks import has_request_hooks
from treespec.targets._models import Obstacle, device_of, rope_switches, text_config
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of
from treespec.targets._row_inputs import read_row_inputs, takes_positions
from treespec.targets.exactness._obstacles import (
    check_chains,
    check_drafts,
    check_trees,
)
from treespec.targets.exactness._probe import KNOWN, probe

# Each family defines its own eager attention. In these families it computes exactly what tree
# attention does.
PLAIN_EAGER = KNOWN | {"gpt_oss"}


@dataclass(frozen=True)
class Method:
    name: str  # "tree", "chain" or "plain"
    reason: str = ""  # why a better method was ruled out
    attention: type[Attention] | None = None  # for trees


def method_for_model(call: PlainSteps, row_hooks: bool) -> Method:
    """Returns the best method that is exact for the model.

    Call it before the prefill, since the probe would overwrite the state that some models keep.
    """
    try:
        check_drafts(call, row_hooks)
    except Obstacle as obstacle:
        return Method("plain", str(obstacle))
    try:
        return Method("tree", attention=tree_attention_for(call))
    except Obstacle as obstacle:
        return _without_trees(call, str(obstacle))


def method_for_step(steps: PlainSteps, best: Method) -> Method:
    """Returns `best`, or a lesser method if the call's own cache or inputs rule `best` out.

    Call it after the prefill.
    """
    if best.name == "tree":
        try:
            check_trees(steps.model, steps.cache, takes_positions(steps.model))
            read_row_inputs(steps)
            return best
        except Obstacle as obstacle:
            best = _without_trees(steps, str(obstacle))
    if best.name == "chain":
        try:
            check_chains(steps.model, steps.cache)
        except Obstacle as obstacle:
            return Method("plain", f"{best.reason}, and {obstacle}")
    return best


def _without_trees(call: PlainSteps, reason: str) -> Method:
    try:
        probe(call, None)
    except Obstacle as obstacle:
        return Method("plain", reason if reason == str(obstacle) else f"{reason}, and {obstacle}")
    return Method("chain", reason)


def tree_attention_for(call: PlainSteps) -> type[Attention]:
    """Returns an attention class with which trees are exact, or raises `Obstacle`."""
    model = call.model
    cache = DynamicCache(config=model.config)
    check_trees(model, cache, takes_positions(model))
    if not (verdict := call.shortcuts.verdict).spares_caches:
        raise Obstacle(f"{verdict} is not the library's own, and trees bypass the model's cache")
    if not verdict.spares_functions and any(map(is_recurrent, cache.layers)):
        raise Obstacle(f"{verdict} is not the library's own, and trees bypass recurrent functions")
    if _can_be_intercepted(call):
        try:
            probe(call, TreeAttention)
            return TreeAttention
        except Obstacle:
            pass
    if len({*layer_windows(model, cache), None}) > 2:
        raise Obstacle("its attention has windows of several sizes")
    probe(call, OwnAttention)
    return OwnAttention


def can_chunk_prefill(call: PlainSteps, method: Method) -> bool:
    """Whether a chunked prefill, or a cached prefix, gives the same results as a single pass."""
    model, config, length = call.model, text_config(call.model), call.text.shape[1]
    changes = [at for _, at in rope_switches(model)] + [getattr(config, "keep_window_size", None)]
    if method.name != "tree" or any(at and at <= length for at in changes):
        return False
    if call.checked.start or call.checked.stop <= length:
        return False
    try:
        if any(map(is_recurrent, cache_layers(call.cache))):
            # Some recurrent layers ignore their cached state when given several tokens.
            probe(call, None)
    except Obstacle:
        return False
    return True


def attention_for_drafting(model: Any) -> type[Attention]:
    """Returns the attention class for a draft model. Raises `Obstacle` if it takes no trees."""
    call = PlainSteps(model, torch.zeros(1, 1, dtype=torch.long), model.generation_config, {})
    call.inputs[call.keyword] = new_cache(model)
    call.max_length = 1  # Drafts need not be exact, so no long text is probed.
    return tree_attention_for(call)


def _can_be_intercepted(call: PlainSteps) -> bool:
    model, shortcuts = call.model, call.shortcuts
    if not shortcuts.verdict.is_stock:
        return False
    config, device = text_config(model), device_of(model)
    name = _transformers.attention_name(config)
    stock = name == "sdpa" or config.model_type in PLAIN_EAGER or shortcuts.cpu_model is not None
    unusual = model.training or torch.is_autocast_enabled(device.type)
    is_fast = is_fast_on(device) and not record_of(model).lacks_triton
    return stock and not unusual and is_fast and not has_request_hooks(model)
