"""Reading the options `prediction` and `grammar`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treespec.decode._grammar import Grammar

KnownText = tuple[list[int] | None, Grammar | None]


def read_known_text(requests: int, prediction: Any, grammar: Any) -> list[KnownText]:
    """Returns each request's prediction and grammar.

    Each option is one value for all requests, or a list with a value or None for each.
    """
    prediction = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    is_flat = not isinstance(prediction, list | tuple) or all(map(_is_token, prediction))
    predictions = _for_each(requests, [prediction] if is_flat else prediction, "prediction")
    is_one = not isinstance(grammar, list | tuple)
    grammars = _for_each(requests, [grammar] if is_one else grammar, "grammar")
    return [*zip(map(_read_prediction, predictions), map(_read_grammar, grammars), strict=True)]


def _is_token(value: Any) -> bool:
    return value is not None and not isinstance(value, Sequence) and np.ndim(value) == 0


def _for_each(requests: int, given: Sequence[Any], name: str) -> list[Any]:
    """With `num_return_sequences`, a prompt's value goes to each of its requests."""
    if not given or requests % len(given):
        raise ValueError(
            f"{name} must be a single value, or one for each of {requests} requests, "
            f"got {len(given)}"
        )
    return [each for each in given for _ in range(requests // len(given))]


def _read_prediction(given: Any) -> list[int] | None:
    if given is None:
        return None
    tokens = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"prediction must be a sequence of token ids from a tokenizer, got {given!r:.60}"
        )
    if (unknown := tokens[(tokens < 0) | (tokens >= 2**31)]).size:
        raise ValueError(f"prediction must have tokens in 0..{2**31 - 1}, got {unknown[0]}")
    return list(tokens.tolist()) or None


def _read_grammar(matcher: Any) -> Grammar | None:
    if matcher is None:
        return None
    if not hasattr(matcher, "compute_bitmask"):
        raise TypeError(f"grammar must be llguidance's LLMatcher, got {type(matcher).__name__}")
    if error := matcher.get_error():
        raise ValueError(f"grammar is not valid: {error}")
    return Grammar(matcher)
