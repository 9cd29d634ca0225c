"""Every private name of transformers that treespec uses, and what differs between its versions."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES, GenerateDecoderOnlyOutput
from transformers.utils import output_capturing

from treespec.targets._stock import is_unchanged

_OUTPUT_FIELDS = {each.name for each in fields(GenerateDecoderOnlyOutput)}
CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"  # renamed in 5.24
# transformers sets this attribute on a model that is asked for hidden states for the first time.
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
# The methods of a model that plain decoding calls between two passes.
BETWEEN_PASSES = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
# The files of the decorators and helpers that a model's `forward` runs through.
HELPERS = [
    f"transformers.{name}"
    for name in ("modeling_rope_utils", "pytorch_utils", "utils.generic", "utils.output_capturing")
]


def cache_keyword(model: Any) -> str:
    """Returns the name of the argument by which the model's `forward` takes its cache."""
    older = CACHE != "cache" and "cache_params" in inspect.signature(model.forward).parameters
    return "cache_params" if older else CACHE


def any_cache(inputs: dict[str, Any]) -> Any:
    """Returns the cache in `inputs`, or None. A few models use a keyword of their own for it."""
    return next((inputs[name] for name in ALL_CACHE_NAMES if name in inputs), None)


class BeforeFinalNorm(int):
    """The index of the last hidden state, for a drafter that reads it before the final norm."""


def hidden_state_options(layers: Sequence[int]) -> dict[str, Any]:
    """Returns the keywords that make a forward pass output the hidden states at `layers`.

    Older versions of transformers index a list of layers differently, so they are asked for every
    layer.
    """
    if not layers:
        return {}
    selects = hasattr(output_capturing, "selected_hidden_states")
    options: dict[str, Any] = {"output_hidden_states": [*map(int, layers)] if selects else True}
    if any(isinstance(each, BeforeFinalNorm) for each in layers):
        options["tie_last_hidden_states"] = False
    return options


def attention_name(config: Any) -> str:
    return str(config._attn_implementation)


def implementations(config: Any) -> tuple[str, str]:
    """Returns the names under which a module looks up its attention, and its experts' code."""
    names = "_attn_implementation", "_experts_implementation"
    attention, experts = (str(getattr(config, name, None)) for name in names)
    return attention, experts


def with_attention(config: Any, name: str) -> Any:
    """Returns a shallow copy of a config that names another attention. Its parts do not change."""
    other = copy.copy(config)
    other._attn_implementation_internal = name
    return other


def has_plain_experts(experts: Any) -> bool:
    unusual = "has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"
    usual = "has_gate", "is_concatenated"
    return not any(getattr(experts, each, False) for each in unusual) and all(
        getattr(experts, each, True) for each in usual
    )


def use_sdpa(config: Any) -> None:
    config._attn_implementation = "sdpa"


def has_default_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}


def has_own_loop(model: Any) -> bool:
    is_stock = type(model)._sample is GenerationMixin._sample
    return not (is_stock and is_unchanged(GenerationMixin, "_sample"))


def has_own_update(model: Any) -> bool:
    """Whether the model overrides how its inputs are updated between steps.

    Such a model carries more from one step to the next than a cache, a mask and positions.
    """
    stock = GenerationMixin._update_model_kwargs_for_generation
    return type(model)._update_model_kwargs_for_generation is not stock


def has_hub_kernels(model: Any) -> bool:
    return bool(getattr(model, "_use_kernels", False))


def is_sharded_by_fsdp(model: Any) -> bool:
    return (getattr(model, "_fsdp_size", None) or 1) > 1


def device_mesh(model: Any) -> Any:
    return getattr(model, "_device_mesh", None)


def ignore_checkpoint_keys(model: Any, pattern: str) -> None:
    """Makes loading ignore the checkpoint's tensors that match `pattern`.

    transformers also finds a checkpoint's MTP layers through these patterns.
    """
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = [*known, pattern]


def pad_token(config: Any) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def dropped_mask_length(config: Any) -> int:
    """Returns the length of the mask that `generate` dropped for hiding nothing, or 0."""
    return int(getattr(config, "_mask_length", None) or 0)


def is_user_cache(cache: Any) -> bool:
    """Whether the caller passed this cache to `generate`."""
    return bool(getattr(cache, "_is_user_defined", False))


def prefill(
    model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], run: Callable[..., Any]
) -> Any:
    """Runs the model's own prefill with `run` as its forward pass, of which chunks make several.

    Returns the outputs of the last.
    """
    return type(model)._prefill(_ModelProxy(model, run), input_ids, config, inputs)


class _ModelProxy:
    def __init__(self, model: Any, run: Callable[..., Any]) -> None:
        self._model, self._run = model, run

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """A model's own `_prefill` may call `super()`, which checks this."""
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._run(inputs)

    def get_compiled_call(self, config: Any) -> Any:
        return self


def one_token_on(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of `inputs`, updated for a text that is one token longer."""
    return dict(
        model._update_model_kwargs_for_generation(
            outputs, dict(inputs), is_encoder_decoder=model.config.is_encoder_decoder
        )
    )


def record_past(layer: Any, states: int) -> None:
    """Makes a cache layer record its past, so that it can be cropped.

    Only newer versions of transformers can also keep the last `states` recurrent states.
    """
    if (activate := getattr(layer, "activate_past_recording", None)) is not None:
        takes_count = inspect.signature(activate).parameters
        activate(**{"recurrent_states_to_keep": states} if takes_count else {})


def count_as_read(cache: Any, tokens: int) -> None:
    """Adds to the recurrent layers' own count of tokens, in the versions that keep one."""
    for layer in cache.layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear += tokens


def dropped_arguments() -> dict[str, Any]:
    """Returns the arguments that `generate` does not pass on to a `custom_generate` function.

    They are read from the stack frame of `generate`.
    """
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "generate" and "custom_generate" in frame.f_locals
    ):
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return {}
    # `generate` has popped this argument from its kwargs, but its decorator's frame still has it.
    given = frame.f_back.f_locals.get("kwargs", {}).get("assistant_tokenizer")
    names = "streamer", "assistant_model", "synced_gpus"
    return {name: frame.f_locals.get(name) for name in names} | {"assistant_tokenizer": given}


def recomputes_activations(model: Any) -> bool:
    """Whether gradient checkpointing is on. Newer versions call it activation checkpointing."""
    is_newer = hasattr(type(model), "is_activation_checkpointing")
    return bool(model.is_activation_checkpointing if is_newer else model.is_gradient_checkpointing)


def install_output_hooks(model: Any, *, wanted: bool) -> None:
    """Installs the hooks that collect hidden states, if they are `wanted` or the config wants them.

    transformers does so on first use, and notes it on the module. A twin shares the hooks but not
    the note, so they would be installed twice.
    """
    for part in _models_in(model):
        asks = wanted or any(v is True for k, v in vars(part.config).items() if "output_" in k)
        if asks and part._can_record_outputs and len(_models_in(part)) == 1:
            output_capturing.maybe_install_capturing_hooks(part)


def _models_in(module: Any) -> list[PreTrainedModel]:
    return [each for each in module.modules() if isinstance(each, PreTrainedModel)]


def captures_outputs(hook: Any) -> bool:
    """Whether `hook` is the one by which transformers collects hidden states or attentions."""
    return getattr(hook, "__module__", None) == output_capturing.__name__
