"""Saved lookup tables."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from treespec import Accepted, Tree
from treespec.drafters import Merged

STORED = Path(__file__).with_name("lookup-1.safetensors")


def taught(texts):
    drafter = Merged()
    for text in texts:
        request = drafter.start(text[:1])
        for last, token in pairwise(text):
            logits = 9 * np.eye(max(text) + 1, dtype=np.float32)[[token]]
            request.update(Tree([last], [0]), Accepted([0], [token], 1), logits)
    return drafter


def guess(drafter, prompt):
    return drafter.start(prompt).propose(3).tokens[1:]


def test_a_loaded_table_drafts_what_was_learned_and_no_request_changes_it(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "table"
    texts = rng.integers(0, 500, (40, 100)).tolist()
    taught(texts).save(path)
    loaded = Merged.load(path)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(guess, [loaded] * 40, [each[:9] for each in texts]))
    assert sum(own == text[9:12] for own, text in zip(found, texts, strict=True)) >= 39
    assert guess(loaded, [600, 601, 602, 600])[0] == 601
    assert guess(loaded, [600]) == []
    loaded.save(tmp_path / "again")
    assert guess(Merged.load(tmp_path / "again"), texts[0][:9]) == found[0]


def test_a_table_of_the_first_format_still_opens():
    assert guess(Merged.load(STORED), [1, 2]) == [3, 4, 5]


def test_damage_is_named(tmp_path):
    data, path = STORED.read_bytes(), tmp_path / "table"
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (-1, -300, 9)]
    cases = [(each, "damaged") for each in (b"", data[:-1], data[:50], *flipped)]
    cases.append((safetensors.numpy.save({"a": np.zeros(1)}), "not a lookup table"))
    cases.append((data.replace(b'"version":"1"', b'"version":"2"'), "upgrade treespec"))
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            Merged.load(path)
    with pytest.raises(FileNotFoundError, match="no file"):
        Merged.load(tmp_path / "missing")
