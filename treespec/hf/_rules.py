"""Reading transformers' processors and stopping criteria as the loop's rules."""

import copy
import math
from typing import Any

import torch
import transformers as hf

from treespec.decode._texts import Group, Rules
from treespec.modeling._transformers import pad_token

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
# The warpers that the core's sampling can stand in for, in the order in which it applies them.
FILTERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}


def form_groups(
    input_ids: torch.Tensor,
    processors: Any,
    criteria: Any,
    options: Any,
    *,
    seeded: bool,
    lockstep: bool,
) -> list[Group]:
    filters: dict[str, Any] = {}
    warpers = None
    if seeded and options.do_sample:
        processors, warpers, filters = _split_off_filters(processors)
    rules = _read_rules(criteria, options, seeded, filters, warpers)
    requests = list(range(len(input_ids)))
    if len(requests) == 1 or lockstep or not _allow_own_speeds(rules, processors):
        return [Group(requests, input_ids, processors, rules)]
    groups = [
        Group([request], input_ids[[request]], _for_request(processors, request), rules)
        for request in requests
    ]
    # On one generator, the order of draws would depend on the widths, and so on the clock.
    for group in groups if rules.sampled and not seeded else ():
        seed = int(torch.randint(2**62, (), device="cpu"))
        group.generator = torch.Generator(input_ids.device).manual_seed(seed)
    return groups


def max_length(criteria: Any) -> int:
    """A caller's own criterion replaces the one from the options."""
    return min([2**60, *(c.max_length for c in criteria if type(c) is hf.MaxLengthCriteria)])


def _split_off_filters(processors: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The first processors, the last ones that the core can apply, and their settings."""
    split, filters = len(processors), {}
    for kind, name in reversed(FILTERS.items()):
        last = processors[split - 1] if split else None
        if (
            type(last) is kind
            and 0 < getattr(last, name) < 2**31
            and getattr(last, "filter_value", -math.inf) == -math.inf
            and getattr(last, "min_tokens_to_keep", 1) == 1
        ):
            split, filters[name] = split - 1, getattr(last, name)
    as_list = hf.LogitsProcessorList
    return as_list(processors[:split]), as_list(processors[split:]), filters


def _read_rules(
    criteria: Any, options: Any, seeded: bool, filters: dict[str, Any], warpers: Any
) -> Rules:
    def of_kind(kind: type) -> list[Any]:
        return [each for each in criteria if type(each) is kind]

    lengths, ends = of_kind(hf.MaxLengthCriteria), of_kind(hf.EosTokenCriteria)
    deadlines = of_kind(hf.MaxTimeCriteria)
    counted = {id(each) for each in lengths + ends + deadlines}
    # With no end token, plain decoding lets a stopped request run on until all have stopped.
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    keeps_scores = bool(options.return_dict_in_generate and options.output_scores)
    return Rules(
        max_length=max_length(criteria),
        end_tokens=frozenset(t for each in ends for t in each.eos_token_id.view(-1).tolist()),
        pad=pad_token(options) if pads else None,
        criteria=hf.StoppingCriteriaList(each for each in criteria if id(each) not in counted),
        deadlines=deadlines,
        sampled=bool(options.do_sample),
        seeded=seeded,
        filters=filters,
        warpers=warpers if keeps_scores else None,
        keeps_scores=keeps_scores,
        keeps_logits=bool(options.return_dict_in_generate and options.output_logits),
    )


def _allow_own_speeds(rules: Rules, processors: Any) -> bool:
    return (
        not (rules.keeps_scores or rules.keeps_logits)
        and all(type(each) in ROW_WISE for each in processors)
        and all(type(each) is hf.StopStringCriteria for each in rules.criteria)
        and (rules.pad is not None or not (rules.criteria or rules.end_tokens))
    )


def _for_request(processors: Any, request: int) -> Any:
    own = hf.LogitsProcessorList(map(copy.copy, processors))
    for processor in own:
        if isinstance(getattr(processor, "prompt_ignore_length", None), torch.Tensor):
            processor.prompt_ignore_length = processor.prompt_ignore_length[[request]]
    return own
