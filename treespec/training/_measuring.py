"""Measures a drafter by decoding prompts that it was not trained on."""

from contextlib import closing
from math import inf
from time import monotonic
from typing import Any

from treespec.decode._stats import Stats
from treespec.engine._engine import Engine
from treespec.training._writing import GREEDY, ONE_TEXT

NODES, NEW_TOKENS, MIN_TOKENS = 15, 128, 12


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
    # A first call may compile kernels, capture graphs or make the 4-bit copy.
    for options in option_sets if prompts else ():
        _answer(model, options, prompts[0], NEW_TOKENS, 0)
    for prompt in prompts:
        start, tokens, share = monotonic(), NEW_TOKENS, seconds / len(option_sets)
        for options, stats in zip(option_sets, runs, strict=True):
            tokens = len(_answer(model, options | {"stats": stats}, prompt, tokens, share))
            share = inf
        # Stop if another prompt that takes as long as this one would overrun the time.
        if 2 * monotonic() - start > end:
            break
    return runs


def _answer(
    model: Any, options: dict[str, Any], prompt: list[int], tokens: int, seconds: float
) -> list[int]:
    """Writes for about `seconds`, but lets even a slow model write `MIN_TOKENS`."""
    end, settings = monotonic() + seconds, GREEDY | ONE_TEXT | {"max_new_tokens": tokens}
    with closing(Engine(model, max_batch=1, **options)) as engine:
        request = engine.add(prompt, cache_key=None, **settings)
        while engine.busy and (len(request.tokens) < MIN_TOKENS or monotonic() < end):
            engine.step()
    if request.error is not None:
        raise request.error
    return request.tokens
