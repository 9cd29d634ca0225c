"""A call's text, cache and other inputs, advanced exactly as transformers' own loop does it."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from treespec.cpu._sharing import SHARING
from treespec.decode._devices import wait_for
from treespec.decode._protocols import UNBOUNDED, Output
from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, new_cache
from treespec.targets._models import PER_TOKEN
from treespec.targets._shortcuts import Shortcuts


class PlainSteps:
    """Runs a call's forward passes with the inputs that the model and its wrappers prepare.

    `text` holds the tokens that the model has read: the prompt, plus those given to `extend`.
    """

    def __init__(
        self,
        model: Any,
        text: Tensor,
        config: Any,
        inputs: dict[str, Any],
        layers: Sequence[int] = (),
    ) -> None:
        self.model, self.text, self.config, self.inputs = model, text, config, dict(inputs)
        self.layers, self.keyword = layers, _transformers.cache_keyword(model)
        # An encoder-decoder's inputs for the generated text have names with this prefix.
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        self.prefix = "decoder_" if self.is_encoder_decoder else ""  # of its inputs' names
        self.uncached = not inputs.get("use_cache", True)  # The caller asked for no cache.
        self.max_length = UNBOUNDED  # of the text, at the end of the call
        self.checked = range(UNBOUNDED)  # the lengths at which drafts are known to be exact
        # Whether passes use the `shortcuts`, and whether those may stand in for attention too.
        self.takes_shortcuts = self.attends = False
        # If set, it gets the logits, ``[T, V]``, of each pass of a single prompt's prefill.
        self.on_prompt_logits: Callable[[Tensor], None] | None = None
        self._outputs: Any = None  # of the last pass

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(self.model)

    @property
    def cache(self) -> Any:
        return self.inputs.get(self.keyword)

    @property
    def mask(self) -> Tensor | None:
        return self.inputs.get(self.prefix + "attention_mask")

    def cached_length(self) -> int:
        """Returns the number of cached tokens, including any that the model or a wrapper added."""
        layers = [
            each for each in cache_layers(self.cache) if getattr(each, "keys", None) is not None
        ]
        if layers:
            return int(layers[0].get_seq_length())
        return (self.text if self.mask is None else self.mask).shape[1]

    def last_positions(self) -> Tensor:
        """Returns the position of each text's last token, ``[B]``.

        If positions have several axes, the first axis is the one for text.
        """
        if (given := self.inputs.get(self.prefix + "position_ids")) is not None:
            return (given[0] if given.ndim == 3 else given)[:, -1].expand(len(self.text))  # type: ignore[no-any-return]
        if self.mask is not None:
            return (self.mask != 0).sum(1) - 1
        return torch.full((len(self.text),), self.cached_length() - 1)

    def fork(self) -> "PlainSteps":
        """Returns a copy that has the same text and its own copy of the cache."""
        other = copy.copy(self)
        other.inputs, other._outputs = copy.deepcopy((self.inputs, self._outputs))
        return other

    def add_cache(self) -> None:
        """Adds a cache to a call that asked for none, since verifying drafts needs one."""
        cache = new_cache(self.model)
        if self.is_encoder_decoder:
            cache = EncoderDecoderCache(cache, DynamicCache())
        self.inputs |= {self.keyword: cache, "use_cache": True}

    def drop_cache(self) -> None:
        self.inputs["use_cache"] = False
        self.replace_cache(None)

    def replace_cache(self, cache: Any) -> None:
        self.inputs[self.keyword] = cache
        self._outputs = _without(self._outputs, self.keyword)

    def returned_cache(self) -> Any:
        if self.uncached and not _transformers.is_user_cache(self.cache):
            return None
        inputs = _transformers.one_token_on(self.model, self._outputs, self.inputs)
        return _transformers.any_cache(inputs)

    def prefill(self) -> Output:
        inputs, passes = self.inputs | _transformers.hidden_state_options(self.layers), []

        def run(given: dict[str, Any]) -> Any:
            passes.append(self._hidden_states(outputs := self._read_prompt(given)))
            return outputs

        with SHARING.watching(self.text.device):
            outputs = _transformers.prefill(self.model, self.text, self.config, inputs, run)
        chunks = zip(*passes, strict=True)
        states = tuple(torch.cat(each, 1) if each[1:] else each[0] for each in chunks)
        self._store_outputs(outputs)
        wait_for(outputs.logits.device)
        return Output(outputs.logits[:, -1:], states)

    def prefill_part(self, start: int, end: int) -> Output:
        """Prefills the prompt's tokens from `start` to `end`. The earlier ones must be cached.

        Only the part that starts at 0 is given the images or audio.
        """
        inputs = self.inputs | _transformers.hidden_state_options(self.layers)
        for name in PER_TOKEN:
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., :end]
        inputs = self.model.prepare_inputs_for_generation(
            self.text[:, :end],
            next_sequence_length=end - start,
            is_first_iteration=not start,
            **inputs,
        )
        with SHARING.watching(self.text.device):
            outputs = self._read_prompt(inputs | {"return_dict": True})
        states = tuple(self._hidden_states(outputs))
        self._store_outputs(outputs)
        return Output(outputs.logits[:, -1:], states)

    def run(self, tokens: Tensor, start: int = 0) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Runs the next `tokens`, ``[B, N]``, and returns their logits and hidden states.

        The tokens are added to the cache, but not to `text` until `extend` is called. Those
        before `start` must have been run already, and are left out.
        """
        count = tokens.shape[1] - start
        inputs = self._prepare(*self._extended(tokens), count)
        if count > 1 and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        inputs |= _transformers.hidden_state_options(self.layers)
        outputs = self._forward(inputs | {"return_dict": True})
        states = tuple(each[:, -count:] for each in self._hidden_states(outputs))
        self._store_outputs(outputs)
        return outputs.logits[:, -count:], states

    def extend(self, tokens: Tensor) -> None:
        self.text, self.inputs = self._extended(tokens)

    def next_inputs(self, ahead: int = 0) -> tuple[dict[str, Any], bool]:
        """Returns the model's inputs for one more token, and whether that step is incremental.

        An incremental step passes just the new token and the existing cache. `ahead` pretends that
        the text is that many tokens longer, with the cache unchanged.
        """
        batch, cache = len(self.text), self.cache
        text, inputs = self._extended(self.text.new_zeros(batch, 1))
        if ahead:
            text = text[:, -1:].expand(-1, text.shape[1] + ahead)
        # With a static cache, transformers would turn the 2D mask into a 4D one for a single row.
        if getattr(cache, "is_compileable", False):
            cache = inputs[self.keyword] = _LengthOnlyCache(self.cached_length())
        found = self._prepare(text, inputs, 1)
        tokens = found.get(self.prefix + "input_ids")
        is_one_token = tokens is not None and tokens.shape == (batch, 1)
        return found, is_one_token and cache is not None and found.get(self.keyword) is cache

    def _read_prompt(self, inputs: dict[str, Any]) -> Any:
        if self.on_prompt_logits is None:
            return self._forward(inputs)
        outputs = self._forward({k: v for k, v in inputs.items() if k != "logits_to_keep"})
        self.on_prompt_logits(outputs.logits[0])
        outputs.logits = outputs.logits[:, -1:].clone()
        return outputs

    def _forward(self, inputs: dict[str, Any]) -> Any:
        if not self.takes_shortcuts:
            return self.model(**inputs)
        tokens, mask = inputs.get("input_ids"), self.mask
        if self.attends and getattr(self.cache, "is_compileable", False) and tokens is not None:
            # transformers makes a square mask for a static cache, which a whole pass cannot take.
            # The model makes the same one again, if it is given the call's.
            length = int(self.cache.get_seq_length()) + tokens.shape[1]
            if self.shortcuts.cpu_model and (
                mask is None or (mask.ndim == 2 and mask.shape[1] >= length)
            ):
                inputs = inputs | {"attention_mask": None if mask is None else mask[:, :length]}
        return self.shortcuts.forward(inputs, self.layers, attends=self.attends)

    def _extended(self, tokens: Tensor) -> tuple[Tensor, dict[str, Any]]:
        inputs = dict(self.inputs)
        for _ in range(tokens.shape[1]):
            inputs = _transformers.one_token_on(self.model, self._outputs, inputs)
        return torch.cat([self.text, tokens.to(self.text.device)], 1), inputs

    def _prepare(self, text: Tensor, inputs: dict[str, Any], count: int) -> dict[str, Any]:
        new = count if inputs.get("use_cache", True) else None
        return dict(
            self.model.prepare_inputs_for_generation(text, next_sequence_length=new, **inputs)
        )

    def _hidden_states(self, outputs: Any) -> list[Tensor]:
        return [outputs[self.prefix + "hidden_states"][at] for at in self.layers]

    def _store_outputs(self, outputs: Any) -> None:
        """Stores a pass's outputs, and adopts any new cache from the model or a wrapper."""
        self._outputs = _without(outputs, "hidden_states", "decoder_hidden_states")
        if outputs.get(self.keyword) is not None:
            self.inputs[self.keyword] = outputs[self.keyword]


def _without(outputs: Any, *names: str) -> Any:
    if not any(name in outputs for name in names):
        return outputs
    return type(outputs)(**{name: each for name, each in outputs.items() if name not in names})


class _LengthOnlyCache(Cache):
    def __init__(self, length: int) -> None:
        super().__init__(layers=[DynamicLayer()])
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length
