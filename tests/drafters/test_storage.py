"""Saved lookup tables."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from treespec import Accepted, Tree
from treespec.drafters import Merged, _storage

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


def test_any_header_gets_a_value_error(tmp_path):
    data, path = STORED.read_bytes(), tmp_path / "table"
    length = int.from_bytes(data[:8], "little")
    good, odd = json.loads(data[8 : 8 + length]), [None, 1.5, "x", [], [2**70, -1], {"a": 1}]
    headers = odd + [good | {name: each} for name in ("__metadata__", "key") for each in odd]
    headers += [
        good | {"key": good["key"] | {name: each}}
        for name in ("dtype", "data_offsets")
        for each in odd
    ]
    headers += [good | {"tokens": good["tokens"] | {"shape": each}} for each in odd]
    for text in [*map(json.dumps, headers), "[" * 100_000]:
        path.write_bytes(len(text).to_bytes(8, "little") + text.encode() + data[8 + length :])
        with pytest.raises(ValueError, match=r"damaged|not a lookup table"):
            Merged.load(path)


@pytest.mark.parametrize("texts", [[], [[1, 2, 3, 4, 5]]])
def test_a_table_needs_no_safetensors_package_and_is_in_its_format(texts, tmp_path, monkeypatch):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    with monkeypatch.context() as bare:
        bare.setitem(sys.modules, "safetensors", None)
        bare.setitem(sys.modules, "safetensors.numpy", None)
        taught(texts).save(ours)
        expected = guess(Merged.load(ours), [1, 2])
    assert expected == ([3, 4, 5] if texts else [])
    with safetensors.safe_open(ours, "numpy") as file:
        safetensors.numpy.save_file(safetensors.numpy.load_file(ours), theirs, file.metadata())
    assert guess(Merged.load(theirs), [1, 2]) == expected


def test_a_plain_tokenizer_has_the_fingerprint_of_its_transformers_wrapper(tmp_path):
    plain, path = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")), tmp_path / "table"
    wrapped = PreTrainedTokenizerFast(tokenizer_object=plain)
    plain.add_special_tokens(["<pad>"])
    stored_by_the_first_release = "a010d841c0f55ced1472d0df0cb314ac888c74c1076d8e6069d34bd9e47e9474"
    assert _storage.tokenizer_fingerprint(plain) == stored_by_the_first_release
    assert _storage.tokenizer_fingerprint(wrapped) == stored_by_the_first_release
    Merged().save(path, plain)
    Merged.load(path, wrapped)
    other = Tokenizer(models.WordLevel({"a": 0, "c": 1}, unk_token="a"))
    with pytest.raises(ValueError, match="another tokenizer"):
        Merged.load(path, PreTrainedTokenizerFast(tokenizer_object=other))
    with pytest.raises(TypeError, match=r"or a tokenizers\.Tokenizer, got str"):
        Merged().save(path, "gpt2")
    with pytest.raises(TypeError, match="must be a transformers tokenizer, got Tokenizer"):
        _storage.check_tokenizer(plain)  # Training needs a chat template.


def test_a_table_opens_with_every_context(tmp_path):
    slots, path = np.zeros(4000, _storage.SLOT), tmp_path / "table"
    slots["key"] = np.random.default_rng(0).integers(1, 2**64, len(slots), np.uint64)
    _storage.write(path, _storage.Stored(slots, np.asarray(Merged()._predictor.weights), ""))
    Merged.load(path).save(path)
    assert sorted(safetensors.numpy.load_file(path)["key"]) == sorted(slots["key"])
