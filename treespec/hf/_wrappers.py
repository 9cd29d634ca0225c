"""What torch.compile, PEFT and users put around a model, or hook into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import GenerationMixin

LIBRARIES = "torch.", "transformers.", "accelerate."
EVERY_ROW = 2**31


def unwrapped(model: Any) -> Any:
    """The model to which torch.compile's and PEFT's wrappers pass `generate` on."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_own_inputs(model: Any) -> bool:
    """Whether the model or a wrapper prepares a step's inputs in a way of its own."""
    prepare = model.prepare_inputs_for_generation
    return getattr(prepare, "__func__", None) is not GenerationMixin.prepare_inputs_for_generation


def has_foreign_hooks(model: Any) -> bool:
    """Hooks inside a model may count on one batch row a request, as PEFT's `adapter_names` do."""
    return any(
        not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(LIBRARIES)
        for hook in _hooks(model)
    )


def activation_settings(model: Any) -> list[dict[str, Any]]:
    """The keywords of PEFT's hooks for an activated LoRA, which acts on a pass's last rows."""
    settings = (getattr(hook, "keywords", {}) for hook in _hooks(model))
    return [each for each in settings if each.get("alora_offsets") is not None]


@contextmanager
def activated_on_every_row(hooks: list[dict[str, Any]]) -> Iterator[None]:
    """After the prompt such an adapter acts on every token, so it must on every row."""
    saved = [(each, each["alora_offsets"]) for each in hooks]
    try:
        for settings, offsets in saved:
            settings["alora_offsets"] = [each and EVERY_ROW for each in offsets]
        yield
    finally:
        for settings, offsets in saved:
            settings["alora_offsets"] = offsets


def _hooks(model: Any) -> Iterator[Any]:
    for module in model.modules():
        if module is not model:
            yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
