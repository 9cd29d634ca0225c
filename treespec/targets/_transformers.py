"""Every private name of transformers that treespec uses, and what differs between its versions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES, GenerateDecoderOnlyOutput
from transformers.utils import output_capturing

_OUTPUT_FIELDS = {each.name for each in fields(GenerateDecoderOnlyOutput)}
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"  # renamed in 5.24
# A model gets this attribute when it is first asked for hidden states.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"


def cache_keyword(model: Any) -> str:
    older = CACHE != "cache" and "cache_params" in inspect.signature(model.forward).parameters
    return "cache_params" if older else CACHE


def any_cache(inputs: dict[str, Any]) -> Any:
    """A few models have a name of their own for it."""
    return next((inputs[name] for name in ALL_CACHE_NAMES if name in inputs), None)


class BeforeFinalNorm(int):
    """The index of the last hidden state, for a drafter that reads it before the final norm."""


def hidden_state_options(layers: Sequence[int]) -> dict[str, Any]:
    """Older versions count a list of layers in another way, so they are asked for all."""
    if not layers:
        return {}
    selects = hasattr(output_capturing, "selected_hidden_states")
    options: dict[str, Any] = {"output_hidden_states": [*map(int, layers)] if selects else True}
    if any(isinstance(each, BeforeFinalNorm) for each in layers):
        options["tie_last_hidden_states"] = False
    return options


def attention_name(config: Any) -> str:
    return str(config._attn_implementation)


def use_sdpa(config: Any) -> None:
    config._attn_implementation = "sdpa"


def has_default_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}


def has_own_loop(model: Any) -> bool:
    return type(model)._sample is not GenerationMixin._sample


def has_own_update(model: Any) -> bool:
    """Whether it carries more from one step to the next than a cache, a mask and positions."""
    stock = GenerationMixin._update_model_kwargs_for_generation
    return type(model)._update_model_kwargs_for_generation is not stock


def has_hub_kernels(model: Any) -> bool:
    return bool(getattr(model, "_use_kernels", False))


def is_sharded_by_fsdp(model: Any) -> bool:
    return (getattr(model, "_fsdp_size", None) or 1) > 1


def device_mesh(model: Any) -> Any:
    return getattr(model, "_device_mesh", None)


def expect_no_use_for(model: Any, pattern: str) -> None:
    """Adds to the checkpoint's tensors that are not the model's own. MTP layers are among them."""
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = [*known, pattern]


def pad_token(config: Any) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def dropped_mask_length(config: Any) -> int:
    """`generate` drops a mask that hides nothing, and keeps its length."""
    return int(getattr(config, "_mask_length", None) or 0)


def is_callers(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def prefill(
    model: Any,
    input_ids: Tensor,
    config: Any,
    inputs: dict[str, Any],
    on_pass: Callable[[Any], None] | None = None,
) -> Any:
    """The last pass's outputs. `on_pass` sees those of every chunk."""
    if on_pass is None:
        return model._prefill(input_ids, config, inputs)
    return type(model)._prefill(_Watched(model, on_pass), input_ids, config, inputs)


class _Watched:
    """Stands in for a model, as a hook would be seen by other threads."""

    def __init__(self, model: Any, on_pass: Callable[[Any], None]) -> None:
        self._model, self._on_pass = model, on_pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        self._on_pass(outputs := self._model(**inputs))
        return outputs

    def get_compiled_call(self, config: Any) -> Any:
        return self


def one_token_on(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """`inputs` for a text that is one token longer."""
    return dict(
        model._update_model_kwargs_for_generation(
            outputs, dict(inputs), is_encoder_decoder=model.config.is_encoder_decoder
        )
    )


def record_past(layer: Any, states: int) -> None:
    """Lets a cache's layer be cropped. Only newer versions can keep recurrent states for that."""
    if (activate := getattr(layer, "activate_past_recording", None)) is not None:
        takes_count = inspect.signature(activate).parameters
        activate(**{"recurrent_states_to_keep": states} if takes_count else {})


def dropped_arguments() -> dict[str, Any]:
    """`generate` does not pass these on to a `custom_generate`, so they come from its frame."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "generate" and "custom_generate" in frame.f_locals
    ):
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return {}
    # It has removed this one from its own keywords, but its decorator has them still.
    given = frame.f_back.f_locals.get("kwargs", {}).get("assistant_tokenizer")
    names = "streamer", "assistant_model", "synced_gpus"
    return {name: frame.f_locals.get(name) for name in names} | {"assistant_tokenizer": given}


def recomputes_activations(model: Any) -> bool:
    """Whether gradient checkpointing is on. Newer versions call it activation checkpointing."""
    is_newer = hasattr(type(model), "is_activation_checkpointing")
    return bool(model.is_activation_checkpointing if is_newer else model.is_gradient_checkpointing)


def captures_outputs(hook: Any) -> bool:
    """Whether it is the hook by which transformers gathers hidden states or attentions."""
    return getattr(hook, "__module__", None) == output_capturing.__name__
