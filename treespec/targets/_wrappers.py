"""Looking through the wrappers that torch.compile and PEFT put around a model."""

from typing import Any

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
