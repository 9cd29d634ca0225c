"""examples/torch_llama.py on SmolLM2's weights, against plain decoding."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples.torch_llama import MODEL, Llama, generate, main

pytestmark = pytest.mark.large
COPY = "Repeat exactly: the cat sat on the mat, the cat sat by the door, the dog sat by the cat."
QUESTIONS, LIMIT = [COPY, "Why is the sky blue?"], 24


@pytest.fixture(scope="module")
def model():
    return Llama(MODEL, batch=2, slots=256, dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts(model):
    return [model.chat_prompt(each) for each in QUESTIONS]


@pytest.fixture(scope="module")
def expected(prompts):
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    texts = (plain.generate(torch.tensor([each]), max_new_tokens=LIMIT) for each in prompts)
    return [text[0, len(prompt) :].tolist() for text, prompt in zip(texts, prompts, strict=True)]


def test_its_text_is_transformers_in_fewer_passes(model, prompts, expected):
    answers, passes = generate(model, prompts, LIMIT, nodes=11)
    assert answers == expected
    assert passes < max(map(len, expected))


def test_a_cache_that_is_not_compacted_would_be_seen(model, prompts, expected, monkeypatch):
    monkeypatch.setattr("treespec.compact_kv", lambda *_, **__: None)
    assert generate(model, prompts, LIMIT, nodes=11)[0] != expected


def test_in_bfloat16_with_its_own_sizing_the_text_is_that_of_single_rows(prompts):
    model = Llama(MODEL, batch=1, slots=256)
    plain, plain_passes = generate(model, prompts[:1], LIMIT, nodes=0)
    answers, passes = generate(model, prompts[:1], LIMIT)
    assert answers == plain
    assert passes < plain_passes == len(plain[0])


def test_it_runs_as_a_script(capsys):
    main("Repeat exactly: the cat sat on the mat by the door.")
    assert "cat sat on the mat" in capsys.readouterr().out
