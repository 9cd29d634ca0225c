"""Reading a prompt and `generate`'s keywords as a request for the engine."""

import copy
import hashlib
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_structure

from treespec.decode._request import Request
from treespec.hf._generate import Unswitched, stop_string_criteria
from treespec.hf._options import OPTIONS, read_seeds
from treespec.hf._rules import Rules, prompts_of
from treespec.targets._hooks import activation_settings
from treespec.targets._models import TOKEN_TYPES, device_of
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
PLACEHOLDER = re.compile(f"({MEDIA.pattern}).*token_(id|index)$")


@dataclass(eq=False)
class Job:
    """A request, and what the engine needs for it besides."""

    request: Request
    steps: PlainSteps | None
    max_length: int  # with the prompt
    rules: Rules
    streamer: Any
    cache_key: Hashable
    prompt: np.ndarray  # its tokens, with their types in the upper bits
    media: bytes  # a digest of its images and sounds
    media_end: int  # The prompt's first pass must reach this far, past their placeholders.
    reported: int = 0

    def take_steps(self) -> PlainSteps:
        """They hold the media, which are not kept beyond the prefill."""
        steps, self.steps = self.steps, None
        assert steps is not None
        return steps

    def text(self) -> np.ndarray:
        """As `prompt`, with the new tokens. Those have the type of the last one before them."""
        tokens = np.array(self.request.tokens, np.int64)
        return np.concatenate([self.prompt, tokens + (self.prompt[-1] >> 32 << 32)])

    def report(self) -> bool:
        """Streams what is new. Returns whether there are new tokens, or it has ended."""
        request = self.request
        new, self.reported = request.tokens[self.reported :], len(request.tokens)
        if new and self.rules.is_late(torch.empty(1, 0, device="cpu")):
            request.end("length")
        if self.streamer is not None:
            try:
                try:
                    for token in new:
                        self.streamer.put(torch.tensor([token], device="cpu"))
                except Exception as error:
                    request.finish_reason = None  # An error at its last token still counts.
                    request.end("error", error)
                if request.finish_reason:
                    self.streamer.end()
            except Exception as error:
                request.error, request.finish_reason = request.error or error, "error"
        return bool(new or request.finish_reason)


def read_job(
    wrapper: Any, ids: Any, cache_key: Hashable, settings: dict[str, Any], longest: int
) -> Job:
    """transformers reads the keywords, so they mean what they mean to `generate`."""
    model, settings = unwrapped(wrapper), dict(settings)
    for name in settings.keys() & NOT_FOR_A_REQUEST.keys():
        raise TypeError(f"a request takes no {name}: {NOT_FOR_A_REQUEST[name]}")
    if (
        settings.get("return_dict_in_generate")
        or settings.get("output_scores")
        or settings.get("output_logits")
    ):
        raise ValueError("a request gives tokens alone, so use generate for scores or logits")
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("PEFT's prompt learning acts only inside its own generate, so use that")
    text = _read_ids(ids, model, longest).to(device_of(model))
    seeds, streamer = read_seeds(settings.pop("seed", None), 1), settings.pop("streamer", None)
    mask = settings.setdefault("attention_mask", torch.ones_like(text))
    if not mask.all() or "position_ids" in settings:  # Its tokens alone do not tell its keys.
        cache_key = None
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
    if (config := keywords.pop("generation_config", None)) is not None:
        # transformers deprecates settings beside a config.
        config = copy.deepcopy(config)
        keywords = config.update(**keywords) | {"generation_config": config}
    wrapper.generate(input_ids=text, **keywords, custom_generate=Unswitched(read))
    ((steps, rules, prompts),) = found
    rules.max_length = min(rules.max_length, longest)
    check_call(steps, rules.max_length)
    if len(steps.text) > 1:
        raise ValueError("a request is one text, so add one for each of num_return_sequences")
    (request,) = rules.requests(steps.text, prompts, lockstep=False, apart=True)
    if streamer is not None:
        streamer.put(steps.text.cpu())

    prompt = text[0].cpu().numpy().copy()
    media = _digest({k: v for k, v in settings.items() if MEDIA.search(k) and v is not None})
    media_end = _end_of_placeholders(model, prompt) if media else 0
    for name in settings.keys() & TOKEN_TYPES:
        prompt += settings[name][0].cpu().numpy().astype(np.int64) << 32
    return Job(
        request, steps, rules.max_length, rules, streamer, cache_key, prompt, media, media_end
    )


def _read_ids(ids: Any, model: Any, longest: int) -> Tensor:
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
    vocabulary, known = model.get_input_embeddings().weight.shape[0], _placeholders(model)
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
        digest.update(repr(value).encode())
    return digest.digest() if media else b""
