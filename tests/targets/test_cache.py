"""The slots' KV cache: what a step allocates, and how the cache is handed back to the caller."""

import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from tests.hf import families, tiny
from tests.hf.comparing import INPUTS, compare, hedging
from tests.hf.planting import plant
from tests.hf.tiny import BATCH, PROMPT
from treespec.decode._batch import Batch
from treespec.generation._call import Call
from treespec.hf import generate
from treespec.targets import _kv
from treespec.targets._attention import OwnAttention, TreeAttention
from treespec.targets._transformers import CACHE
from treespec.targets._tree import TreeTarget
from treespec.targets.exactness import _method


def decode_one_short_and_one_long(family):
    """One request stops at once, and the other runs for 200 tokens."""
    model = tiny.model(family)
    inputs = {name: each[:2] for name, each in BATCH.items()}
    # The bias allows EOS only after the first prompt's last token, and bans that token from the
    # output.
    end, last = 23, int(BATCH["input_ids"][0, -1])
    bias = [[[end], -100.0], [[last], -100.0], [[last, end], 200.0]]
    options = {"sequence_bias": bias, "eos_token_id": end}
    stats, _ = compare(model, inputs, options.copy, 200, hedging, nodes=8)
    assert stats.tokens == 1 + 200


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_a_request_that_stopped_long_ago_is_caught_up(family):
    decode_one_short_and_one_long(family)


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (Call._catch_up, "while (behind", "if (behind"),
        (TreeTarget.reserve, "min(past.tolist())", "max(past.tolist())"),
    ],
    ids=["catching up for one pass only", "evicting by the live request"],
)
def test_a_planted_bug_is_caught(monkeypatch, function, right, wrong):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises((AssertionError, IndexError, RuntimeError, ValueError)):
        decode_one_short_and_one_long("mistral")


@pytest.mark.parametrize("attention", [TreeAttention, OwnAttention])
def test_a_step_allocates_under_half_of_the_cache(monkeypatch, attention):
    """Every allocation of a step counts, even one that is freed at once."""
    allocated, take_step = [], Batch.step

    def profiled(loop):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            take_step(loop)
        allocated.append(sum(max(0, each.self_cpu_memory_usage) for each in profiler.events()))

    monkeypatch.setattr(Batch, "step", profiled)
    monkeypatch.setattr(_method, "tree_attention_for", lambda _: attention)
    model, cache = tiny.model("llama", head_dim=64), hf.DynamicCache()
    prompt = torch.randint(1, tiny.VOCABULARY, (2, 2000), generator=torch.manual_seed(0))
    texts = generate(model, prompt, max_new_tokens=13, nodes=0)[:, 2000:]
    allocated.clear()
    generate(model, prompt, max_new_tokens=13, **{CACHE: cache}, drafter=hedging(texts), nodes=8)
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert len(allocated) == 6  # From the fourth step on, one request has finished.
    assert (max(allocated) < size / 2) == (attention is TreeAttention)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"eos_token_id": 17}, {"max_new_tokens": 3}])
def test_a_static_cache(family, inputs, options):
    def static():
        return {"cache_implementation": "static", **options}

    stats, _ = compare(tiny.build(family), INPUTS[inputs], static, make=hedging, nodes=8)
    assert stats.drafted or stats.passes == 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_callers_static_cache_keeps_its_memory_and_serves_the_next_turn(family):
    model, texts = tiny.model(family), []
    for decode in (type(model).generate, lambda *a, **k: generate(*a, nodes=9, **k)):
        cache, text, addresses = hf.StaticCache(model.config, 62), PROMPT, set()
        for _ in range(3):
            text = decode(model, text, **{CACHE: cache}, max_new_tokens=16)
            text = torch.cat([text, text[:, 4:7]], 1)
            addresses.add(tuple(layer.keys.data_ptr() for layer in cache.layers))
        texts.append((text.tolist(), int(cache.get_seq_length())))
        assert len(addresses) == 1
    assert texts[0] == texts[1]


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_slides_past_the_first_buffers(family):
    compare(tiny.model(family), BATCH, new_tokens=330, make=hedging, nodes=15)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_a_cache_carries_over_to_the_next_turn(family, configured, inputs):
    model, texts = tiny.model(family), []
    for decode in (type(model).generate, lambda *a, **k: generate(*a, nodes=9, **k)):
        cache = hf.DynamicCache(config=model.config if configured else None)
        text, mask = (
            INPUTS[inputs]["input_ids"],
            INPUTS[inputs].get("attention_mask", PROMPT * 0 + 1),
        )
        for _ in range(3):
            text = decode(
                model,
                text,
                attention_mask=mask,
                **{CACHE: cache},
                max_new_tokens=15,
                eos_token_id=17,
            )
            text = torch.cat([text, text[:, 4:7]], 1)
            mask = torch.nn.functional.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1)
        texts.append((text.tolist(), cache.get_seq_length()))
    assert texts[0] == texts[1]


@pytest.mark.parametrize(("family", "method"), [("mistral", "tree"), ("lfm2", "plain")])
def test_a_cache_that_records_its_past_keeps_it(family, method, recwarn):
    cache = hf.DynamicCache(config=families.model(family).config)
    cache.activate_past_recording()
    families.check(families.model(family), families.prompt(2, 15), method, **{CACHE: cache})


def test_a_failed_call_leaves_a_usable_cache():
    class Failing(hf.LogitsProcessor):
        def __call__(self, input_ids, scores):
            if input_ids.shape[1] == 12:
                raise KeyboardInterrupt
            return scores

    model, cache = tiny.model("llama"), hf.DynamicCache()
    expected = model.generate(PROMPT, max_new_tokens=9)
    with pytest.raises(KeyboardInterrupt):
        generate(model, PROMPT, **{CACHE: cache}, logits_processor=[Failing()], max_new_tokens=9)
    assert torch.equal(
        model.generate(expected[:, :13], **{CACHE: cache}, max_new_tokens=5), expected
    )


def test_a_device_without_kernels_compacts_through_torch(monkeypatch):
    monkeypatch.setattr(_kv, "kernel_problem", lambda device: "none here")
    compare(tiny.model("gemma3_text"), BATCH, make=hedging, nodes=15)
