"""Reading a prompt and `generate`'s keywords as a request for the engine."""

import hashlib
import inspect
import os
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_structure
from transformers import GenerationConfig, GenerationMixin

from treespec.core._checks import checked_integer
from treespec.decode._protocols import Output
from treespec.decode._request import Request, Rule
from treespec.hf._generate import Unswitched, stop_string_criteria
from treespec.hf._known_text import read_known_text
from treespec.hf._options import OPTIONS, read_seeds
from treespec.hf._rules import Rules, new_generator, prompts_of
from treespec.targets._hooks import activation_settings
from treespec.targets._models import PER_TOKEN, TOKEN_TYPES, device_of, position_limit
from treespec.targets._plain import PlainSteps
from treespec.targets._row_inputs import MEDIA
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._refusals import check_call

NOT_FOR_A_REQUEST = {
    **dict.fromkeys({*OPTIONS} - {"seed"}, "give it to Engine, for all requests"),
    **dict.fromkeys(("cache", "past_key_values"), "the engine has the cache, so use cache_key"),
    **dict.fromkeys(("input_ids", "inputs", "inputs_embeds"), "its prompt is the tokens in ids"),
    "adapter_names": "requests share their passes, so call set_adapter while the engine is idle",
    "custom_generate": "the engine is the decoding loop",
}
FIXED = {"use_cache": True, "cache_implementation": "dynamic", "return_dict_in_generate": False}
# Any other keyword that is no setting goes to the model, and so may change a prompt's keys.
NOT_MEDIA = {*PER_TOKEN, "tokenizer", *inspect.signature(GenerationMixin.generate).parameters}
PLACEHOLDER = re.compile(f"({MEDIA.pattern}).*token_(id|index)$")


@dataclass
class SharedPrefill:
    """Jobs that have the same prompt, and what the first of them has read for all."""

    steps: PlainSteps | None = None
    output: Output | None = None
    memory: Any = None


@dataclass(eq=False)
class Job:
    """A request, and what the engine needs for it besides."""

    request: Request
    steps: PlainSteps | None
    rules: Rules
    streamer: Any
    cache_key: Hashable
    prompt: np.ndarray  # its tokens, with their types in the upper bits
    media: bytes  # a digest of its images and sounds
    media_end: int  # The prompt's first pass must reach this far, past their placeholders.
    reported: list[int] = field(default_factory=list)  # a copy, as the caller may edit the tokens
    shared: SharedPrefill | None = None
    # Given an earlier job's key, how many of its tokens may be reused. None asks for an equal key.
    may_reuse: Callable[[Any], int] | None = None

    def take_steps(self) -> PlainSteps:
        """They hold the media, which are not kept beyond the prefill."""
        steps, self.steps = self.steps, None
        assert steps is not None
        return steps

    def another_choice(self, generator: torch.Generator, prediction: Any, grammar: Any) -> "Job":
        """A job like this unqueued one, without encoding its media again. They share their logits
        processors, which must therefore keep no state.
        """
        assert self.steps is not None
        text, known = self.steps.text, read_known_text(1, prediction, grammar)
        (request,) = self.rules.requests(
            text, [self.request.prompt], known, lockstep=False, generator=generator
        )
        request.top_logprobs = self.request.top_logprobs
        return replace(self, request=request, steps=self.steps.fork(), reported=[])

    def text(self) -> np.ndarray:
        """As `prompt`, with the new tokens. Those have the type of the last one before them."""
        tokens = np.array(self.reported, np.int64)
        return np.concatenate([self.prompt, tokens + (self.prompt[-1] >> 32 << 32)])

    def report(self) -> bool:
        """Streams what is new. Returns whether there are new tokens, or it has ended."""
        request = self.request
        new = request.tokens[len(self.reported) :]
        self.reported += new
        if new and self.rules.is_late(torch.empty(1, 0, device="cpu")):
            request.end("length")
        if self.streamer is not None:
            had_error = request.error
            for token in new:
                if request.error is had_error:
                    self._stream("put", torch.tensor([token], device="cpu"))
            if request.finish_reason:
                self._stream("end")
        return bool(new or request.finish_reason)

    def _stream(self, method: str, *values: Tensor) -> None:
        try:
            getattr(self.streamer, method)(*values)
        except Exception as error:
            self.request.end("error", error)


def read_job(
    wrapper: Any, ids: Any, cache_key: Hashable, settings: dict[str, Any], longest: int
) -> Job:
    """transformers reads the keywords, so they mean what they mean to `generate`."""
    model = unwrapped(wrapper)
    settings = _checked(wrapper, cache_key, settings)
    seeds, streamer = read_seeds(settings.pop("seed", None), 1), settings.pop("streamer", None)
    known = read_known_text(1, settings.pop("prediction", None), settings.pop("grammar", None))
    generator, logprobs = settings.pop("generator", None), settings.pop("logprobs", None)
    if logprobs is not None:
        logprobs = checked_integer(logprobs, "logprobs", 0, 2**31 - 1)
    _check_generator(generator, seeds, device_of(model))
    media = {
        name: value
        for name, value in settings.items()
        if value is not None
        and name not in NOT_MEDIA
        and not hasattr(model.generation_config, name)
    }
    text = _read_ids(ids, model, longest, bool(media)).to(device_of(model))
    for name in PER_TOKEN:
        if settings.get(name) is not None:
            settings[name] = torch.atleast_2d(torch.as_tensor(settings[name], device=text.device))
            if (given := settings[name].shape[-1]) != text.shape[1]:
                raise ValueError(
                    f"{name} must have a value for each of {text.shape[1]} ids, got {given}"
                )
    if settings.get("attention_mask") is None:  # transformers would guess one from the pad token.
        settings["attention_mask"] = torch.ones_like(text)
    if not settings["attention_mask"].all() or settings.get("position_ids") is not None:
        cache_key = None  # Its tokens alone do not tell its keys.
    found: list[tuple[PlainSteps, Rules, list[list[int]]]] = []

    def read(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        if activation_settings(model):
            raise ValueError("an activated LoRA acts only inside PEFT's own generate, so use that")
        steps = PlainSteps(model, input_ids, generation_config, inputs)
        rules = Rules(logits_processor, stopping_criteria, generation_config, seeds)
        found.append((steps, rules, prompts_of(steps, inputs_tensor)))
        return input_ids

    keywords = settings | stop_string_criteria(model, settings) | FIXED
    wrapper.generate(input_ids=text, **keywords, custom_generate=Unswitched(read))
    ((steps, rules, prompts),) = found
    # With positions of its own, it may reach the model's last one sooner.
    ahead = max(0, int(steps.last_positions().max()) + 1 - steps.text.shape[1])
    if ahead + steps.text.shape[1] >= position_limit(model):
        raise ValueError(
            f"position_ids must leave room for an answer below {position_limit(model)}"
        )
    rules.max_length = min(rules.max_length, longest, position_limit(model) - ahead)
    check_call(steps, rules.max_length)
    if len(steps.text) > 1:
        raise ValueError("a request is one text, so add one for each of num_return_sequences")
    if generator is None and rules.rule == Rule.TORCH:
        generator = new_generator(text.device)
    (request,) = rules.requests(steps.text, prompts, known, lockstep=False, generator=generator)
    request.top_logprobs = logprobs
    if streamer is not None:
        streamer.put(steps.text.cpu())

    prompt = text[0].cpu().numpy().copy()
    media_end = _end_of_placeholders(model, prompt) if media else 0
    for types in map(settings.get, TOKEN_TYPES):
        prompt += 0 if types is None else types[0].cpu().numpy().astype(np.int64) << 32
    return Job(
        request,
        steps,
        rules,
        streamer,
        cache_key,
        prompt,
        _digest(media),
        media_end,
    )


def settings_in(config: Any) -> dict[str, Any]:
    """Those that a `GenerationConfig` sets, as keywords."""
    names = (
        name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers"))
    )
    return {name: value for name in names if (value := getattr(config, name, None)) is not None}


def _checked(wrapper: Any, cache_key: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings as keywords alone, since transformers deprecates any beside a config."""
    for name in given.keys() & NOT_FOR_A_REQUEST.keys():
        raise TypeError(f"a request takes no {name}: {NOT_FOR_A_REQUEST[name]}")
    if any(map(given.get, ("return_dict_in_generate", "output_scores", "output_logits"))):
        raise ValueError("a request keeps no scores or logits, so use logprobs or generate")
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("PEFT's prompt learning acts only inside its own generate, so use that")
    if not isinstance(cache_key, Hashable) or isinstance(cache_key, Tensor):
        raise TypeError(
            f"cache_key must be a value such as a string, got {type(cache_key).__name__}"
        )
    settings = settings_in(given.get("generation_config")) | given
    settings.pop("generation_config", None)
    return settings


def _check_generator(generator: Any, seeds: list[int] | None, device: torch.device) -> None:
    if generator is None:
        return
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if generator.device.type != device.type:
        raise ValueError(f"generator must be on the model's {device}, got {generator.device}")
    if seeds is not None:
        raise ValueError("seed and generator are two ways to sample, so give one of them")


def _read_ids(ids: Any, model: Any, longest: int, has_media: bool) -> Tensor:
    """As ``[1, T]``. A token that the model lacks would fail the passes of all requests."""
    tokens = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, as a tokenizer gives them, got {ids!r:.60}")
    if tokens.ndim != 1 or not 0 < len(tokens) < longest:
        raise ValueError(
            f"ids must be a line of 1 to {longest - 1} tokens, to leave room for an answer within "
            f"max_length, got shape {tokens.shape}"
        )
    # A placeholder for media may lie beyond the embeddings.
    vocabulary, known = (
        model.get_input_embeddings().weight.shape[0],
        _placeholders(model) * has_media,
    )
    unknown = tokens[((tokens < 0) | (tokens >= vocabulary)) & ~np.isin(tokens, known)]
    if unknown.size:
        raise ValueError(f"ids must be in 0..{vocabulary - 1}, got {unknown[0]}")
    return torch.from_numpy(tokens.astype(np.int64))[None]


def _placeholders(model: Any) -> list[int]:
    settings = vars(model.config).items()
    return [value for name, value in settings if PLACEHOLDER.search(name) and type(value) is int]


def _end_of_placeholders(model: Any, prompt: np.ndarray) -> int:
    places = np.flatnonzero(np.isin(prompt, _placeholders(model)))
    return int(places[-1]) + 1 if places.size else len(prompt)


def _digest(media: dict[str, Any]) -> bytes:
    """Two images have the same placeholder tokens, and only their values tell them apart."""
    digest = hashlib.sha256(repr(tree_structure(media)).encode())
    for value in tree_leaves(media):
        if isinstance(value, np.ndarray | Tensor):
            value = torch.as_tensor(value).detach().cpu().contiguous()
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
            value = value.shape, value.dtype
        elif not isinstance(value, int | float | str | None):  # Its contents cannot be compared.
            value = os.urandom(16)
        digest.update(repr(value).encode())
    return digest.digest() if media else b""
