"""Requests share passes up to where the model changes, and only those that get there leave."""

import pytest
import torch

from tests.engine.test_engine import SETTINGS, Watcher, answer, drain
from tests.heads.test_decoding import TINY, load_target
from tests.hf import families, tiny
from tests.targets.test_switches import build
from treespec.hf import Engine, Stats, generate
from treespec.targets.exactness import _lengths

PROMPTS = [3, 5, 7, 3, 5], [4, 6] * 10, [9, 8, 7] * 4, [2] * 31, [6] * 32


def with_changed_code(model):
    class Mine(type(model.model.layers[0].mlp)):
        pass

    for layer in model.model.layers:
        layer.mlp.__class__ = Mine
    return model


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(_lengths, "MAX_NEW_TOKENS", 40)


MODELS = {name: lambda name=name: build(name) for name in ("phi3", "phi3, long", "long", "doge")}
MODELS["changed code"] = lambda: with_changed_code(families.build("llama"))
MODELS["changed, with windows"] = lambda: with_changed_code(tiny.build("gemma3_text"))
MODELS["changed hybrid"] = lambda: with_changed_code(families.build("qwen3_5_text"))


@pytest.mark.parametrize("name", MODELS)
def test_every_logit_is_plain_decodings_on_both_sides(name):
    model, watcher = MODELS[name](), Watcher()
    engine = Engine(model, max_batch=4, drafter=watcher, nodes=5)
    requests = [engine.add(each, max_length=56) for each in PROMPTS]
    for _ in range(4):  # A model that cannot read a prompt in chunks admits one in each step.
        engine.step()
    assert [each.error for each in requests] == [None] * 5
    assert all(each.tokens for each in requests[:4])
    assert not requests[4].tokens  # One that has left still counts toward `max_batch`.
    drain(engine)
    options = {"max_length": 56, "output_logits": True, "return_dict_in_generate": True}
    for prompt, request in zip(PROMPTS, requests, strict=True):
        expected = MODELS[name]().generate(torch.tensor([prompt]), **options)
        assert request.error is None
        assert request.tokens == expected.sequences[0, len(prompt) :].tolist()
        for count, logits in enumerate(expected.logits[1:], 1):
            found = watcher.logits[*prompt, *request.tokens[:count]][0]
            torch.testing.assert_close(found, logits[0], atol=2e-3, rtol=0)


def test_a_request_keeps_its_settings_when_it_leaves():
    model = build("long")
    engine, settings = Engine(model), [each for each in SETTINGS if "tokenizer" not in each]
    requests = []
    for each in settings:
        own = {"generator": torch.Generator().manual_seed(4)} if "min_p" in each else {}
        requests.append(engine.add(PROMPTS[1], max_length=60, logprobs=1, **each, **own))
    drain(engine)
    for each, request in zip(settings, requests, strict=True):
        torch.manual_seed(4)
        expected = generate(model, torch.tensor([PROMPTS[1]]), max_length=60, nodes=0, **each)
        assert request.tokens == expected[0, 20:].tolist()
        assert len(request.logprobs) == len(request.tokens)


def test_one_that_has_left_holds_nobody_up_and_can_be_aborted():
    engine = Engine(build("long"), max_batch=2, nodes=0)
    far = engine.add([2] * 30, max_length=128, eos_token_id=None)
    for _ in range(6):
        engine.step()
    near = engine.add(PROMPTS[0], max_new_tokens=2)
    engine.step()
    assert (near.finish_reason, far.finish_reason) == ("length", None)
    engine.abort(far)
    engine.step()
    assert (far.finish_reason, engine.busy) == ("abort", False)


def test_a_short_text_is_reused_whatever_its_limit():
    model = build("long")
    engine, ends = Engine(model), [*range(model.config.vocab_size)]
    first = answer(engine, PROMPTS[2], max_length=128, eos_token_id=ends, cache_key="a")
    prompt = [*first.prompt, *first.tokens, 1]
    second = answer(engine, prompt, max_length=50, cache_key="a")
    assert second.cached_tokens == 12
    assert second.tokens == model.generate(torch.tensor([prompt]), max_length=50)[0, 14:].tolist()


def test_the_lookup_takes_over_from_a_head():
    model, stats = with_changed_code(load_target()), Stats()
    engine = Engine(model, drafter=TINY / "eagle3", nodes=7, stats=stats)
    request = answer(engine, PROMPTS[0], max_length=60)
    expected = model.generate(torch.tensor([PROMPTS[0]]), max_length=60)
    assert request.tokens == expected[0, 5:].tolist()
    assert 0 < stats.sources["head"] < stats.passes - 10
