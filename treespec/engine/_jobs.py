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
from treespec.generation._keywords import Unswitched, stop_string_criteria
from treespec.generation._known_text import read_known_text
from treespec.generation._options import OPTIONS, read_seeds
from treespec.generation._rules import Rules, new_generator, prompts_of
from treespec.targets._hooks import activation_settings
from treespec.targets._models import PER_TOKEN, TOKEN_TYPES, device_of, position_limit
from treespec.targets._plain import PlainSteps
from treespec.targets._row_inputs import MEDIA
from treespec.targets._wrappers import unwrapped
from treespec.targets.exactness._refusals import check_call

NOT_FOR_A_REQUEST = {
    **dict.fromkeys({*OPTIONS} - {"seed"}, "give it to Engine, for all requests"),
    **dict.fromkeys(("cache", "past_key_values"), "the engine owns the cache; use cache_key"),
    **dict.fromkeys(("input_ids", "inputs", "inputs_embeds"), "give the prompt's tokens as ids"),
    "adapter_names": "all requests share a pass, so call set_adapter while the engine is idle",
    "custom_generate": "the engine is the decoding loop",
}
FIXED = {"use_cache": True, "cache_implementation": "dynamic", "return_dict_in_generate": False}
# A keyword that is neither one of these nor a generation setting goes to the model. It is treated
# as media, since it may change the prompt's KV cache.
NOT_MEDIA = {*PER_TOKEN, "tokenizer", *inspect.signature(GenerationMixin.generate).parameters}
SCORED_ROWS = 128  # how many rows of logits become log-probabilities at once
PLACEHOLDER = re.compile(f"({MEDIA.pattern}).*token_(id|index)$")


class TooLongToScore(ValueError):
    """A prompt that must be prefilled in one pass would have too many logits to hold."""


@dataclass
class SharedPrefill:
    """The prefill of jobs that have the same prompt. The first job runs it, and the rest
    reuse it.
    """

    steps: PlainSteps | None = None
    output: Output | None = None
    memory: Any = None


@dataclass(eq=False)
class Job:
    """A request, with everything else that the engine needs to serve it."""

    request: Request
    steps: PlainSteps | None
    rules: Rules
    streamer: Any
    cache_key: Hashable
    prompt: np.ndarray  # the prompt's tokens, with their token types in the upper 32 bits
    media: bytes  # a digest of the request's images and audio
    media_end: int  # the end of the media placeholders, which the first prefill chunk must cover
    # The tokens reported so far. They are a copy, since the caller may edit `request.tokens`.
    reported: list[int] = field(default_factory=list)
    shared: SharedPrefill | None = None
    # Given an earlier job's `cache_key`, returns how many of that job's tokens may be reused. With
    # None, the two keys must be equal.
    may_reuse: Callable[[Any], int] | None = None
    # After `score_prompt`: the prompt from its second token on, as a text that keeps its logprobs.
    scores: Request | None = None

    def score_prompt(self) -> None:
        """Has the prefill fill `scores`. Call it before `another_choice`."""
        assert self.steps is not None
        prompt = self.request.prompt
        self.scores = scores = replace(self.request, tokens=[], logprobs=[])

        def note(logits: Tensor) -> None:
            for rows in logits[: len(prompt) - 1 - len(scores.tokens)].split(SCORED_ROWS):
                scores.tokens += prompt[len(scores.tokens) + 1 :][: len(rows)]
                if len(rows):
                    scores.note_logprobs(rows)

        self.steps.on_prompt_logits = note

    def take_steps(self) -> PlainSteps:
        """Returns `steps` and forgets them, so that their media are freed after the prefill."""
        steps, self.steps = self.steps, None
        assert steps is not None
        return steps

    def another_choice(self, generator: torch.Generator, prediction: Any, grammar: Any) -> "Job":
        """Returns a job for another answer to the same prompt, without encoding its media again.

        This job must not be queued yet. The two share their prefill, and their logits processors,
        which must therefore keep no state.
        """
        assert self.steps is not None
        text, known = self.steps.text, read_known_text(1, prediction, grammar)
        (request,) = self.rules.requests(
            text, [self.request.prompt], known, lockstep=False, generator=generator
        )
        request.top_logprobs = self.request.top_logprobs
        self.shared = self.shared or SharedPrefill()
        return replace(self, request=request, steps=self.steps.fork(), reported=[])

    def text(self) -> np.ndarray:
        """Returns `prompt` and then the new tokens, which take the last prompt token's type."""
        tokens = np.array(self.reported, np.int64)
        return np.concatenate([self.prompt, tokens + (self.prompt[-1] >> 32 << 32)])

    def report(self) -> bool:
        """Streams the new tokens. Returns whether there were any, or the request has ended."""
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
    """Checks a prompt and its settings, and returns them as a `Job`.

    The settings go through the model's own `generate`, so they mean exactly what they mean there.
    """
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
        cache_key = None  # The tokens alone do not determine this request's KV cache.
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
            raise ValueError(
                "an activated LoRA works only in PEFT's generate, so call that instead"
            )
        steps = PlainSteps(model, input_ids, generation_config, inputs)
        rules = Rules(logits_processor, stopping_criteria, generation_config, seeds)
        found.append((steps, rules, prompts_of(steps, inputs_tensor)))
        return input_ids

    keywords = settings | stop_string_criteria(model, settings) | FIXED
    wrapper.generate(input_ids=text, **keywords, custom_generate=Unswitched(read))
    ((steps, rules, prompts),) = found
    # With its own `position_ids`, a request may reach the model's position limit sooner.
    ahead = max(0, int(steps.last_positions().max()) + 1 - steps.text.shape[1])
    if ahead + steps.text.shape[1] >= position_limit(model):
        raise ValueError(
            f"position_ids must leave room for an answer below {position_limit(model)}"
        )
    rules.max_length = min(rules.max_length, longest, position_limit(model) - ahead)
    check_call(steps, rules.max_length)
    if len(steps.text) > 1:
        raise ValueError("a request is one text, so add several in place of num_return_sequences")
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
    """Returns the settings that a `GenerationConfig` sets, as keywords."""
    names = (
        name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers"))
    )
    return {name: value for name in names if (value := getattr(config, name, None)) is not None}


def _checked(wrapper: Any, cache_key: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Checks a request's settings, and returns them with any `generation_config` as keywords.

    transformers deprecates passing both a config and keywords.
    """
    for name in given.keys() & NOT_FOR_A_REQUEST.keys():
        raise TypeError(f"a request takes no {name}: {NOT_FOR_A_REQUEST[name]}")
    if any(map(given.get, ("return_dict_in_generate", "output_scores", "output_logits"))):
        raise ValueError("a request keeps no scores or logits, so use logprobs or generate")
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("prompt learning works only in PEFT's generate, so call that instead")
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
    """Checks a prompt's tokens, and returns them as ``[1, T]``.

    A token outside the vocabulary must be caught here, or it would fail a pass for all requests.
    """
    tokens = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, as a tokenizer gives them, got {ids!r:.60}")
    if tokens.ndim != 1 or not 0 < len(tokens) < longest:
        raise ValueError(
            f"ids must be one sequence of 1 to {longest - 1} tokens, to leave room for an answer "
            f"within max_length, got shape {tokens.shape}"
        )
    # A media placeholder's id may lie outside the embedding table.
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
    """Hashes the media's contents, since different images have the same placeholder tokens."""
    digest = hashlib.sha256(repr(tree_structure(media)).encode())
    for value in tree_leaves(media):
        if isinstance(value, np.ndarray | Tensor):
            value = torch.as_tensor(value).detach().cpu().contiguous()
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
            value = value.shape, value.dtype
        elif not isinstance(value, int | float | str | None):
            # An arbitrary object cannot be compared, so make the digest match no other.
            value = os.urandom(16)
        digest.update(repr(value).encode())
    return digest.digest() if media else b""
