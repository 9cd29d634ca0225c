"""The served model, which turns a checked request into jobs for the engine."""

import logging
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from treespec import hf
from treespec.decode._request import Request
from treespec.engine._engine import Engine
from treespec.engine._jobs import Job
from treespec.serving._checks import RequestError
from treespec.serving._formats import format_of
from treespec.serving._grammars import GrammarCompiler
from treespec.serving._parsing import Parser, RequiredCall, TextParser, chat_parser
from treespec.serving._plain import plain_requests
from treespec.serving._prompts import (
    EncodedPrompt,
    Encoder,
    chat_templates,
    media_kinds,
    template_names,
    tokenizer_of,
)
from treespec.serving._requests import Query, Served
from treespec.targets._models import position_limit, text_config
from treespec.targets.exactness._refusals import Refusal

logger = logging.getLogger("treespec.serving")
LONGEST_CONTEXT = 2**20  # for a model whose config gives none
MAX_SCORES = 2**19  # log-probabilities of prompts' tokens and their alternatives, in one request


@dataclass
class Task:
    """One choice that is ready to be decoded."""

    prompt: EncodedPrompt
    request: Request
    parser: Parser
    job: Job | None  # None if the engine cannot run the model
    plain_keywords: dict[str, Any] = field(default_factory=dict)  # for `decode_plainly`


@dataclass
class Prepared:
    """A request that is ready to be decoded."""

    prompt_tokens: int
    prediction: list[int]
    tasks: list[Task]


class ServedModel:
    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        name: str,
        drafter: Any = None,
        max_batch: int = 8,
        max_length: int | None = None,
        media_hosts: Collection[str] = (),
    ) -> None:
        self.model = hf.enable(model, drafter=drafter)
        self.processor, self.max_batch = processor, max_batch
        self.tokenizer, limit = tokenizer_of(processor), min(position_limit(model), LONGEST_CONTEXT)
        if not 2 <= (context := limit if max_length is None else max_length) <= limit:
            raise ValueError(f"--max-length must be in 2..{limit} for this model, got {context}")
        ends = model.generation_config.eos_token_id
        self.end_tokens = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
        vocabulary, kinds = text_config(model).vocab_size, media_kinds(processor)
        shipped = getattr(self.tokenizer, "response_template", None)
        self.format = format_of("\n".join(chat_templates(processor)), shipped)
        self.served = Served(
            name, context, vocabulary, *template_names(processor), kinds, media_hosts
        )
        self.added_tokens = {
            at: each.content for at, each in self.tokenizer.added_tokens_decoder.items()
        }
        # A fine-tune often ends its turns with another token than the EOS in its config.
        turn_ends = self.tokenizer.eos_token, *self.format.ends
        others = [at for at, text in self.added_tokens.items() if text in turn_ends]
        self.turn_ends = [*dict.fromkeys(self.end_tokens + others)]
        self.grammars = GrammarCompiler(self.tokenizer, vocabulary, self.turn_ends, self.format)
        self.engine: Engine | None = None
        try:
            if not model.config.is_encoder_decoder:
                engine = Engine(model, max_batch=max_batch, max_length=context, drafter=drafter)
                engine.weights_may_change = False
                self.engine = self._warm_up(engine)
        except Refusal as refusal:
            logger.warning("treespec: requests are decoded plainly, one at a time, as %s", refusal)

    def _warm_up(self, engine: Engine) -> Engine:
        """Decodes a short request at start-up, and returns the engine.

        The first request determines which decoding method is exact for the model. If the model
        cannot run at all, the error is raised here and not in a client's request.
        """
        request = engine.add([0], max_new_tokens=2, tokenizer=self.tokenizer)
        while engine.busy:
            engine.step()
        if request.error is not None:
            raise request.error
        return engine

    def ends_of(self, query: Query) -> list[int]:
        """Returns the tokens that end the query's answers, unless it has `ignore_eos`."""
        return self.end_tokens if query.texts else self.turn_ends

    def encode(self, query: Query, encoder: Encoder) -> list[EncodedPrompt]:
        prompts, context = encoder.encode(query), self.served.context
        for length in (len(each.ids) for each in prompts):
            if not 0 < length < context:
                problem = f"must have 1 to {context - 1} tokens, got {length}"
                raise RequestError(query.prompt_field, problem)
        scores = (
            sum(len(each.ids) for each in prompts) * query.choices * (1 + (query.logprobs or 0))
        )
        if query.scores_prompts and scores > MAX_SCORES:
            raise RequestError("echo", f"may ask for {MAX_SCORES} log-probabilities, got {scores}")
        return prompts

    def prepare(
        self, query: Query, prompts: list[EncodedPrompt], grammar: Any, encoder: Encoder
    ) -> Prepared:
        """Builds each choice's request and parser."""
        predicted, context = query.given.get("prediction", ""), self.served.context
        prediction = encoder.tokenizer.encode(predicted, add_special_tokens=False)
        if len(prediction) > context:
            raise RequestError("prediction", f"must have at most {context} tokens")
        known_text = {"prediction": prediction, "grammar": grammar}
        tasks = [t for each in prompts for t in self._tasks(query, each, known_text, encoder)]
        return Prepared(sum(len(each.ids) for each in prompts), prediction, tasks)

    def _tasks(
        self, query: Query, prompt: EncodedPrompt, known_text: dict[str, Any], encoder: Encoder
    ) -> list[Task]:
        keywords = self._settings(query, len(prompt.ids)) | {"tokenizer": encoder.tokenizer}
        for name, value in prompt.inputs.items():
            keywords[name] = value.to(self.model.device) if isinstance(value, Tensor) else value
        prompt.inputs = {}  # The engine frees media after the prefill.
        first, *others = generators = self._generators(query)
        if self.engine is None:
            requests = plain_requests(query, prompt.ids, keywords, generators)
            return [Task(prompt, e, self._parser(query, prompt), None, keywords) for e in requests]
        first_choice = {"generator": first, "logprobs": query.logprobs}
        job = self.engine.read(prompt.ids, None, keywords | known_text | first_choice)
        if query.scores_prompts:
            job.score_prompt()
        jobs = [job, *(job.another_choice(each, **known_text) for each in others)]
        return [Task(prompt, each.request, self._parser(query, prompt), each) for each in jobs]

    def _generators(self, query: Query) -> list[torch.Generator]:
        """Returns a generator for each choice, so that no choice's samples depend on another's."""
        seed = query.given.get("seed", secrets.randbits(64))
        seeds = ((seed + at) % 2**64 for at in range(query.choices))
        return [torch.Generator(self.model.device).manual_seed(each) for each in seeds]

    def _settings(self, query: Query, prompt_tokens: int) -> dict[str, Any]:
        given, settings = query.given, dict(query.settings)
        room, config = self.served.context - prompt_tokens, self.model.generation_config
        # An answer of no tokens still needs its prefill, which always gives one.
        settings["max_new_tokens"] = max(1, min(settings.get("max_new_tokens", room), room))
        settings["eos_token_id"] = None if given.get("ignore_eos") else self.ends_of(query) or None
        if settings.get("do_sample", config.do_sample) and config.top_k is None:
            settings.setdefault("top_k", 0)  # transformers would take 50.
        if "logit_bias" in given:
            settings["sequence_bias"] = {(int(k),): v for k, v in given["logit_bias"].items()}
        penalties = given.get("frequency_penalty", 0), given.get("presence_penalty", 0)
        if any(penalties):
            settings["logits_processor"] = [Penalties(prompt_tokens, *penalties)]
        return settings | {"num_return_sequences": 1}

    def _parser(self, query: Query, prompt: EncodedPrompt) -> Parser:
        if query.texts:
            continued = () if self.model.config.is_encoder_decoder else prompt.ids
            return TextParser(self.tokenizer, continued)
        if query.required_tools:
            return RequiredCall(chat_parser(self.format, self.tokenizer, prompt.ids, []))
        return chat_parser(self.format, self.tokenizer, prompt.ids, query.tools)


@dataclass
class Penalties(LogitsProcessor):
    """OpenAI's frequency and presence penalties, which count only the answer's tokens."""

    prompt_tokens: int
    frequency: float
    presence: float

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        answer = input_ids[:, self.prompt_tokens :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, scores.new_ones(answer.shape))
        return scores - self.frequency * counts - self.presence * (counts > 0)
