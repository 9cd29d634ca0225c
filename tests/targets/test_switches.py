"""Models whose behaviour changes at some position in a text, or under some settings."""

import copy

import pytest
import torch
import transformers as hf

from tests.hf import families
from tests.hf.comparing import assert_same_output
from tests.hf.families import check, prompt
from tests.hf.planting import plant
from treespec.generation._call import Call
from treespec.hf import Stats, generate
from treespec.targets._transformers import CACHE

LONG = {"rope_type": "longrope", "original_max_position_embeddings": 32, "factor": 4.0}
LONG |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
SWITCHING = {
    "phi3": ("phi3", {"original_max_position_embeddings": 32}),
    "phi3, long": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONG}),
    "long": ("llama", {"max_position_embeddings": 128, "rope_parameters": LONG}),
    "dynamic": ("llama", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC}),
    "doge": ("doge", {"keep_window_size": 32}),
}
pytestmark = pytest.mark.filterwarnings("error:treespec decodes")


def build(name):
    kind, settings = SWITCHING[name]
    return families.build(kind, **settings)


def across(name, inputs, new_tokens=40, **options):
    """Dynamic RoPE remembers its furthest position, so each side gets a model of its own."""
    options |= {"max_new_tokens": new_tokens, "return_dict_in_generate": True, **inputs}
    expected, stats = build(name).generate(**copy.deepcopy(options)), Stats()
    drafter = families.Decoys(expected.sequences[:, inputs["input_ids"].shape[1] :])
    found = generate(build(name), **options, drafter=drafter, nodes=20, stats=stats)
    assert_same_output(found, expected, families.ROUNDING)
    return stats


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("length", [10, 31, 32, 33, 40])
@pytest.mark.parametrize("name", SWITCHING)
def test_across_a_switch(name, length, batch):
    stats = across(name, prompt(batch, length), output_logits=True)
    drafts_on = name == "long" or (name.startswith("phi3") and CACHE == "cache")
    assert stats.drafted >= 0.4 * batch * (40 if drafts_on else 32 - length) - 1
    assert stats.reason or length >= 32


@pytest.mark.parametrize("name", SWITCHING)
def test_a_request_that_has_stopped_still_moves_the_switch(name):
    inputs = prompt(2, 28)
    inputs["attention_mask"][1, :20] = 0
    first = build(name).generate(**inputs, max_new_tokens=1)[0, -1]
    across(name, inputs, eos_token_id=int(first))


def test_the_furthest_request_stops_after_the_switch():
    inputs = prompt(2, 40)
    inputs["attention_mask"][1, :30] = 0
    first = build("long").generate(**inputs, max_new_tokens=1)[0, -1]
    across("long", inputs, 12, eos_token_id=int(first))


@pytest.mark.parametrize("name", ["long", "dynamic"])
def test_a_length_that_only_a_criterion_gives(name):
    options = {"stopping_criteria": [hf.MaxLengthCriteria(80)], "output_logits": True}
    assert across(name, prompt(1, 10), 5, **options).tokens == 70


def test_phi3_with_a_part_of_its_prompt_cached():
    inputs, model = prompt(1, 40), build("phi3")
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(inputs["input_ids"][:, :20], **{CACHE: cache})
    across("phi3", inputs, output_logits=True, **{CACHE: cache})


@pytest.mark.parametrize("name", ["long", "dynamic"])
def test_without_a_cache_all_keys_change_at_a_switch(name):
    with pytest.warns(RuntimeWarning, match="use_cache=False, and its"):
        across(name, prompt(1, 10), use_cache=False, output_logits=True)


def test_a_seed_gives_one_text_across_a_switch():
    options = {**prompt(2, 10), "do_sample": True, "seed": 5, "max_new_tokens": 40}
    alone = generate(build("long"), **options, nodes=0)
    drafter = families.Decoys(alone[:, 10:])
    assert torch.equal(generate(build("long"), **options, drafter=drafter, nodes=20), alone)


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (Call._decode_phase, "_pause = pause =", "_pause = UNBOUNDED; pause ="),
        (Call.needs_lockstep, "return straddles or", "return"),
    ],
    ids=["a row past the switch", "own speeds"],
)
def test_a_planted_bug_is_caught(monkeypatch, function, right, wrong):
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(AssertionError):  # noqa: PT012
        for length in range(26, 31):
            across("long", prompt(1, length), output_logits=True)
        test_the_furthest_request_stops_after_the_switch()


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {CACHE: hf.DynamicCache()}])
@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_window_in_the_config_that_the_model_ignores(kind, options):
    """The model's mask ignores the window, and only its default cache applies it."""
    check(families.build(kind, sliding_window=6), prompt(2, 9), output_logits=True, **options)


def test_dynamic_quantisation_takes_one_row(recwarn):
    model = torch.ao.quantization.quantize_dynamic(families.build("llama"), {torch.nn.Linear})
    assert "scales all rows" in check(model, prompt(2, 9), "plain", output_logits=True).reason
    assert any("without drafts" in str(each.message) for each in recwarn)


def test_without_a_cache_an_indexer_breaks_ties_in_another_way():
    with pytest.warns(RuntimeWarning, match="use_cache=False may change"):
        check(families.model("deepseek_v32"), prompt(1, 9), "plain", 20, use_cache=False)


def test_the_probe_leaves_dynamic_rope_its_longest_text():
    models = [families.build("olmo2", **SWITCHING["dynamic"][1]) for _ in range(2)]
    for model in models:
        model.generate(**prompt(1, 40), max_new_tokens=40)
    options = {**prompt(1, 45), "max_new_tokens": 20}
    assert torch.equal(generate(models[0], **options), models[1].generate(**options))


def test_a_model_that_drops_its_cache_to_recompute_activations():
    model = families.build("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0).train()
    model.gradient_checkpointing_enable()
    options = {**prompt(1, 9), "max_new_tokens": 10}
    with pytest.warns(RuntimeWarning, match="without drafts"):
        assert torch.equal(generate(model, **options), model.generate(**options))
