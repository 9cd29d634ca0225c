"""Measures a drafter by decoding prompts that it was not trained on."""

from math import inf
from time import monotonic
from typing import Any

import torch

from treespec.decode._stats import Stats
from treespec.hf._generate import generate
from treespec.targets._models import device_of, position_limit
from treespec.training._writing import GREEDY, ONE_TEXT

NODES, NEW_TOKENS, MIN_TOKENS = 15, 128, 12


class _Deadline:
    """A stopping criterion with a time limit. It lets even a slow model write `MIN_TOKENS`."""

    def __init__(self, seconds: float) -> None:
        self._end, self._tokens = monotonic() + seconds, 0

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self._tokens += 1
        is_over = self._tokens >= MIN_TOKENS and monotonic() > self._end
        return input_ids.new_full([len(input_ids)], is_over, dtype=torch.bool)


def tokens_per_pass(model: Any, drafter: Any, prompts: list[list[int]], seconds: float) -> float:
    (stats,) = _decode(model, [{"drafter": drafter, "nodes": NODES}], prompts, seconds)
    return stats.tokens_per_pass


def speedup(model: Any, drafter: Any, prompts: list[list[int]], seconds: float) -> float:
    """Returns the speed-up over the default drafter, from the first token on."""
    runs = _decode(model, [{}, {"drafter": drafter}], prompts, seconds)
    default, ours = (each.tokens / (each.seconds - each.prefill_seconds) for each in runs)
    return ours / default


def _decode(
    model: Any, option_sets: list[dict[str, Any]], prompts: list[list[int]], seconds: float
) -> list[Stats]:
    """Decodes as many of the prompts as there is time for, and returns each set's stats.

    All sets write the same number of tokens, since an answer gets easier to guess as it goes on.
    """
    runs, end = [Stats() for _ in option_sets], monotonic() + seconds
    for prompt in prompts:
        ids = torch.tensor([prompt], device=device_of(model))
        settings: dict[str, Any] = GREEDY | ONE_TEXT | {"attention_mask": torch.ones_like(ids)}
        settings["max_new_tokens"] = min(NEW_TOKENS, position_limit(model) - len(prompt))
        # A first call may compile kernels, capture graphs or make the 4-bit copy.
        for options in option_sets if prompt is prompts[0] else ():
            generate(model, ids, **settings, **options, stopping_criteria=[_Deadline(0)])
        start, criteria = monotonic(), [_Deadline(seconds / len(option_sets))]
        for options, stats in zip(option_sets, runs, strict=True):
            text = generate(
                model, ids, **settings, **options, stopping_criteria=criteria, stats=stats
            )
            settings["max_new_tokens"], criteria = text.shape[1] - len(prompt), [_Deadline(inf)]
        # Stop if another prompt that takes as long as this one would overrun the time.
        if 2 * monotonic() - start > end:
            break
    return runs
