"""A call's text, cache and other inputs, which move on just as in transformers' own loop."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from treespec.decode._devices import wait_for
from treespec.decode._protocols import Output
from treespec.targets import _transformers
from treespec.targets._cache import cache_layers, new_cache
from treespec.targets._models import PER_TOKEN


class PlainSteps:
    """`text` is what the model has read. The model and its wrappers say what each pass needs."""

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
        self.prefix = "decoder_" * model.config.is_encoder_decoder  # of the text's own inputs
        self.uncached = not inputs.get("use_cache", True)  # as the caller asked
        # Gives a context for each pass. With this one, they are the model's own.
        self.kernels: Callable[[], AbstractContextManager[None]] = nullcontext
        self._outputs: Any = None  # of the last pass

    @property
    def cache(self) -> Any:
        return self.inputs.get(self.keyword)

    @property
    def mask(self) -> Tensor | None:
        return self.inputs.get(self.prefix + "attention_mask")

    def slots(self) -> int:
        """The tokens in the cache, with any that only the model or a wrapper knows of."""
        layers = [
            each for each in cache_layers(self.cache) if getattr(each, "keys", None) is not None
        ]
        if layers:
            return int(layers[0].get_seq_length())
        return (self.text if self.mask is None else self.mask).shape[1]

    def last_positions(self) -> Tensor:
        """``[B]``: where each text's last token is. Of several axes, the first is the text's."""
        if (given := self.inputs.get(self.prefix + "position_ids")) is not None:
            return (given[0] if given.ndim == 3 else given)[:, -1].expand(len(self.text))  # type: ignore[no-any-return]
        if self.mask is not None:
            return (self.mask != 0).sum(1) - 1
        return torch.full((len(self.text),), self.slots() - 1)

    def fork(self) -> "PlainSteps":
        """The same text with a cache of its own."""
        other = copy.copy(self)
        other.inputs, other._outputs = copy.deepcopy((self.inputs, self._outputs))
        return other

    def lend_cache(self) -> None:
        """Drafts need a cache, even where the caller asked for none."""
        cache = new_cache(self.model)
        if self.prefix:
            cache = EncoderDecoderCache(cache, DynamicCache())
        self.inputs |= {self.keyword: cache, "use_cache": True}

    def drop_cache(self) -> None:
        self.inputs |= {self.keyword: None, "use_cache": False}
        self._outputs = _without(self._outputs, self.keyword)

    def returned_cache(self) -> Any:
        if self.uncached and not _transformers.is_callers(self.cache):
            return None
        inputs = _transformers.one_token_on(self.model, self._outputs, self.inputs)
        return _transformers.any_cache(inputs)

    def prefill(self) -> Output:
        inputs, passes = self.inputs | _transformers.hidden_state_options(self.layers), []

        def note(outputs: Any) -> None:
            passes.append(self._hidden_states(outputs))

        watch = note if self.layers and self.config.prefill_chunk_size else None
        with self.kernels():
            outputs = _transformers.prefill(self.model, self.text, self.config, inputs, watch)
        chunks = zip(*passes or [self._hidden_states(outputs)], strict=True)
        states = tuple(torch.cat(each, 1) if each[1:] else each[0] for each in chunks)
        self._keep(outputs)
        wait_for(outputs.logits.device)
        return Output(outputs.logits[:, -1:], states)

    def prefill_part(self, start: int, end: int) -> Output:
        """Reads that part of the prompt, after what is cached. Only the first has the media."""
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
        with self.kernels():
            outputs = self.model(**inputs, return_dict=True)
        states = tuple(self._hidden_states(outputs))
        self._keep(outputs)
        return Output(outputs.logits[:, -1:], states)

    def run(self, tokens: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The logits and hidden states of these next tokens, ``[B, N]``. It caches them too, but
        only `extend` makes them text.
        """
        count = tokens.shape[1]
        inputs = self._prepare(*self._with(tokens), count)
        if count > 1 and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        inputs |= _transformers.hidden_state_options(self.layers)
        with self.kernels():
            outputs = self.model(**inputs, return_dict=True)
        states = tuple(each[:, -count:] for each in self._hidden_states(outputs))
        self._keep(outputs)
        return outputs.logits[:, -count:], states

    def extend(self, tokens: Tensor) -> None:
        self.text, self.inputs = self._with(tokens)

    def next_inputs(self, ahead: int = 0) -> tuple[dict[str, Any], bool]:
        """What the model would be given for one more token, and whether that is just the token
        with the cache. With `ahead`, the text is that much longer, and the cache is not.
        """
        batch, cache = len(self.text), self.cache
        text, inputs = self._with(self.text.new_zeros(batch, 1))
        if ahead:
            text = text[:, -1:].expand(-1, text.shape[1] + ahead)
        if getattr(cache, "is_compileable", False):  # It would be given a mask for one row.
            cache = inputs[self.keyword] = _OfLength(self.slots())
        found = self._prepare(text, inputs, 1)
        tokens = found.get(self.prefix + "input_ids")
        is_lone = tokens is not None and tokens.shape == (batch, 1)
        return found, is_lone and cache is not None and found.get(self.keyword) is cache

    def _with(self, tokens: Tensor) -> tuple[Tensor, dict[str, Any]]:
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

    def _keep(self, outputs: Any) -> None:
        """A model may have made a new cache, or a wrapper may have given it one."""
        self._outputs = _without(outputs, "hidden_states", "decoder_hidden_states")
        if outputs.get(self.keyword) is not None:
            self.inputs[self.keyword] = outputs[self.keyword]


def _without(outputs: Any, *names: str) -> Any:
    if not any(name in outputs for name in names):
        return outputs
    return type(outputs)(**{name: each for name, each in outputs.items() if name not in names})


class _OfLength(Cache):
    def __init__(self, length: int) -> None:
        super().__init__(layers=[DynamicLayer()])
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length
