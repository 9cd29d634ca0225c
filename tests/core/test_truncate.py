import copy
import pickle

import numpy as np
import pytest

from treespec import Accepted, compact_kv, truncate


def paths(lib, rng, batch, width, tokens):
    rows, counts = np.tile(np.arange(width), (batch, 1)), rng.integers(1, width + 1, batch)
    return Accepted(*map(lib.array, (rows, rng.integers(0, tokens, (batch, width)), counts)))


def plainly(tokens, ends, limit):
    first_end = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
    return tokens[: min(first_end + 1, limit)]


@pytest.mark.parametrize("width", [1, 5, 32, 100])
@pytest.mark.parametrize("ends", [(), [3], {3, 7, 2**32 - 1}, "an array"])
def test_a_path_ends_at_its_first_end_token_or_its_limit(lib, rng, width, ends):
    accepted, limits = paths(lib, rng, 20, width, 2 * width + 4), rng.integers(0, width + 2, 20)
    known = [*range(1000, 1070), 3] if ends == "an array" else ends
    ends = lib.strided(known) if ends == "an array" else ends
    whole = accepted.tolist()
    expected = [plainly(path, known, limit) for path, limit in zip(whole, limits, strict=True)]
    assert truncate(accepted, end_tokens=ends).tolist() == [plainly(p, known, 999) for p in whole]
    assert truncate(accepted, limit=2).tolist() == [path[:2] for path in whole]
    for out in (None, accepted):
        cut = truncate(accepted, end_tokens=ends, limit=lib.array(limits), out=out)
        rows, tokens, counts = lib.fields(cut)
        assert counts == list(map(len, expected))
        assert tokens == [path + [-1] * (width - len(path)) for path in expected]
        assert rows == [[*range(count), *[-1] * (width - count)] for count in counts]
    assert cut is accepted


def test_an_empty_path_moves_nothing_and_survives_a_copy(lib):
    accepted = Accepted(lib.array([[0, 2, -1]] * 2), lib.array([[5, 6, -1]] * 2), 2)
    cut, cache = truncate(accepted, limit=lib.array([0, 9])), lib.array([[0, 1, 2]] * 2)
    compact_kv(cache, cut, 0, axis=1)
    assert lib.list(cache) == [[0, 1, 2], [0, 2, 2]]
    for twin in (cut, copy.copy(cut), *([pickle.loads(pickle.dumps(cut))] if lib.on_host else [])):
        assert twin.tolist() == [[], [5, 6]]


def test_bad_arguments(lib):
    accepted = Accepted(lib.array([0, 1]), lib.array([5, 6]), 2)
    with pytest.raises(ValueError, match="limit must be in 0"):
        truncate(accepted, limit=-1)
    with pytest.raises(ValueError, match=r"end_tokens\[1\] must be a token"):
        truncate(accepted, end_tokens=[1, -1])
    with pytest.raises(TypeError, match="end_tokens must be an array or a list, got int"):
        truncate(accepted, end_tokens=2)
    if not lib.on_host:
        with pytest.raises(ValueError, match="end_tokens must be on cuda"):
            truncate(accepted, end_tokens=range(65))
