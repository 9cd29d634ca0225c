"""Looking through the wrappers that torch.compile and PEFT put around a model."""

from typing import Any

import torch
from transformers import GenerationMixin

from treespec.targets._stock import is_own


def unwrapped(model: Any) -> Any:
    """Returns the inner model, to which torch.compile's and PEFT's wrappers delegate `generate`."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_own_inputs(model: Any) -> bool:
    """Whether the model, or a wrapper of it, overrides `prepare_inputs_for_generation`."""
    prepare = model.prepare_inputs_for_generation
    stock = GenerationMixin.prepare_inputs_for_generation
    return getattr(prepare, "__func__", None) is not stock or not is_own(stock)


def more_compilations(model: Any) -> Any:
    """Returns a context in which torch may compile a function at least 64 times.

    A compiled `forward` sees more kinds of pass here than the 8 that torch allows by default. Those
    compilations stay cached and would use up the caller's limit, so for a compiled model the limit
    stays raised afterwards.
    """
    config = torch._dynamo.config
    limit = max(64, config.cache_size_limit)
    if hasattr(model.forward, "_torchdynamo_orig_callable"):
        config.cache_size_limit = limit
    return config.patch(cache_size_limit=limit)
