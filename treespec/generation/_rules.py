"""Reading transformers' processors and stopping criteria as the requests' own settings."""

import copy
import math
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from treespec.decode._drafts import real_tokens
from treespec.decode._request import Group, Request, Rule, Sampling
from treespec.generation._known_text import KnownText
from treespec.targets._plain import PlainSteps
from treespec.targets._stock import is_unchanged
from treespec.targets._transformers import pad_token

# Processors that keep no state between calls and treat each row of a batch on its own.
ROW_WISE = {
    hf.EpsilonLogitsWarper,
    hf.EtaLogitsWarper,
    hf.ExponentialDecayLengthPenalty,
    hf.ForcedBOSTokenLogitsProcessor,
    hf.ForcedEOSTokenLogitsProcessor,
    hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.MinPLogitsWarper,
    hf.NoBadWordsLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.SequenceBiasLogitsProcessor,
    hf.SuppressTokensAtBeginLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.TypicalLogitsWarper,
}
# The warpers that `Sampling` can stand in for, in the order in which it applies them.
FILTERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}


class Rules:
    """A call's logits processors and stopping criteria, from which its requests are made.

    The most common ones become plain numbers, so that they need no Python call for each token.
    """

    def __init__(
        self, processors: Any, criteria: Any, config: Any, seeds: list[int] | None
    ) -> None:
        def of_kind(kind: type) -> list[Any]:
            return [each for each in criteria if _stock_kind(each) is kind]

        lengths, ends = of_kind(hf.MaxLengthCriteria), of_kind(hf.EosTokenCriteria)
        # A caller's own criterion replaces the one from the options.
        self.max_length: int = min([2**60, *(each.max_length for each in lengths)])
        self.end_tokens = frozenset(t for e in ends for t in e.eos_token_id.view(-1).tolist())
        self.deadlines = of_kind(hf.MaxTimeCriteria)  # checked once a pass, and agreed across ranks
        counted = {id(each) for each in lengths + ends + self.deadlines}
        self.criteria = hf.StoppingCriteriaList(c for c in criteria if id(c) not in counted)
        # With no EOS token, plain decoding lets a stopped request run on until all have stopped.
        self.pad = pad_token(config) if any(hasattr(c, "eos_token_id") for c in criteria) else None
        self.keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        self.keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
        self.processors, self.seeds = processors, seeds
        self.rule = (Rule.SEEDED if seeds else Rule.TORCH) if config.do_sample else Rule.GREEDY

    def requests(
        self,
        input_ids: Tensor,
        prompts: list[list[int]],
        known: list[KnownText],
        *,
        lockstep: bool,
        generator: torch.Generator | None = None,
    ) -> list[Request]:
        """Returns a request for each row of `input_ids`.

        A single request samples with `generator`, or with torch's default generator if that is
        None.
        """
        count, length = input_ids.shape
        together = count > 1 and (lockstep or not self._can_skip_lockstep())
        filters: dict[str, Any]
        rest, warpers, filters = self.processors, None, {}
        if self.rule != Rule.GREEDY:
            rest, warpers, filters = _split_off_filters(self.processors)
        has_penalty_alone = list(map(_stock_kind, rest)) == [hf.RepetitionPenaltyLogitsProcessor]
        is_ordinary = not (
            together or self._keeps_scores_or_logits() or (rest and not has_penalty_alone)
        )
        penalised: list[list[int]] = [[]] * count
        if is_ordinary and rest:
            filters["penalty"], penalised, rest = (
                rest[0].penalty,
                _penalised(rest[0], input_ids),
                [],
            )
        elif not is_ordinary and self.rule == Rule.TORCH:
            rest, warpers, filters = self.processors, None, {}

        shared = self._group(input_ids, rest, warpers) if together else None
        requests = []
        for row, (prompt, (prediction, grammar)) in enumerate(zip(prompts, known, strict=True)):
            if grammar is not None:
                grammar.check_ends(self.end_tokens)
            group = shared
            if not together and (rest or self.criteria or self._keeps_scores_or_logits()):
                group = self._group(
                    input_ids[[row]], _for_row(rest, row) if count > 1 else rest, warpers
                )
            # Each request gets its own generator. With a shared one, the order of the draws would
            # depend on the trees' widths, and so on timing.
            if self.rule == Rule.TORCH and count > 1 and not together:
                generator = new_generator(input_ids.device)
            sampling = Sampling(
                rule=self.rule,
                penalised=penalised[row],
                seed=self.seeds[row] if self.seeds else 0,
                generator=generator,
                device=input_ids.device,
                **filters,
            )
            # Plain decoding emits a token even if the prompt is at the limit.
            limit = max(1, self.max_length - length)
            requests.append(
                Request(
                    prompt=prompt,
                    limit=limit,
                    end_tokens=self.end_tokens,
                    sampling=sampling,
                    group=group,
                    prediction=prediction,
                    grammar=grammar,
                )
            )
        return requests

    def is_late(self, input_ids: Tensor) -> bool:
        return any(deadline(input_ids, None).any() for deadline in self.deadlines)

    def _keeps_scores_or_logits(self) -> bool:
        return self.keeps_scores or self.keeps_logits

    def _can_skip_lockstep(self) -> bool:
        return (
            not self._keeps_scores_or_logits()
            and all(_stock_kind(each) in ROW_WISE for each in self.processors)
            and all(_stock_kind(each) is hf.StopStringCriteria for each in self.criteria)
            and (self.pad is not None or not (self.criteria or self.end_tokens))
        )

    def _group(self, input_ids: Tensor, processors: Any, warpers: Any) -> Group:
        return Group(
            input_ids=input_ids,
            processors=hf.LogitsProcessorList(processors),
            criteria=self.criteria,
            pad=self.pad,
            scores=() if self.keeps_scores else None,
            logits=() if self.keeps_logits else None,
            warpers=warpers if self.keeps_scores else None,
        )


def _stock_kind(rule: Any) -> type | None:
    """Returns the class of a processor or a criterion, or None if its code has been changed."""
    kind = type(rule)
    return kind if "__call__" in vars(kind) and is_unchanged(kind, "__call__") else None


def new_generator(device: torch.device) -> torch.Generator:
    """Returns a generator seeded from torch's default one, so `torch.manual_seed` controls it."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), device="cpu")))


def prompts_of(steps: PlainSteps, encoder_input: Tensor | None) -> list[list[int]]:
    """Returns each request's prompt without padding, preceded by the encoder's input if it
    is text.
    """
    prompts = _real_rows(steps.text, real_tokens(steps.text, steps.mask, steps.text.shape[1]))
    read = encoder_input
    if not steps.is_encoder_decoder or read is None or read.ndim != 2 or read.is_floating_point():
        return prompts
    read, mask = (
        read.repeat_interleave(len(prompts) // len(read), 0),
        steps.inputs.get("attention_mask"),
    )
    real = read >= 0
    if mask is not None and mask.shape == read.shape:
        real &= mask.to(read.device) != 0
    return [first + last for first, last in zip(_real_rows(read, real), prompts, strict=True)]


def _real_rows(tokens: Tensor, real: Tensor) -> list[list[int]]:
    pairs = zip(tokens.cpu().numpy(), real.cpu().numpy(), strict=True)
    return [row[is_real].tolist() for row, is_real in pairs]


def _penalised(processor: Any, input_ids: Tensor) -> list[list[int]]:
    skipped = processor.prompt_ignore_length
    starts = skipped.tolist() if isinstance(skipped, Tensor) else [skipped or 0] * len(input_ids)
    return [row[start:] for row, start in zip(input_ids.tolist(), starts, strict=True)]


def _split_off_filters(processors: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Splits off the trailing processors that `Sampling` can replace.

    Returns the other processors, the trailing ones, and the latter's settings as keywords.
    """
    split, filters = len(processors), {}
    for kind, name in reversed(FILTERS.items()):
        last = processors[split - 1] if split else None
        if (
            _stock_kind(last) is kind
            and 0 < getattr(last, name) < 2**31
            and getattr(last, "filter_value", -math.inf) == -math.inf
            and getattr(last, "min_tokens_to_keep", 1) == 1
        ):
            split, filters[name] = split - 1, getattr(last, name)
    as_list = hf.LogitsProcessorList
    return as_list(processors[:split]), as_list(processors[split:]), filters


def _for_row(processors: Any, row: int) -> Any:
    copies = hf.LogitsProcessorList(map(copy.copy, processors))
    for processor in copies:
        if isinstance(getattr(processor, "prompt_ignore_length", None), torch.Tensor):
            processor.prompt_ignore_length = processor.prompt_ignore_length[[row]]
    return copies
