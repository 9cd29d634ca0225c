"""With `seed=`, one seed gives one text."""

import pytest
import torch
import transformers as hf

import treespec
from tests.hf import tiny
from tests.hf.comparing import hedging
from tests.hf.tiny import BATCH, PROMPT
from treespec.hf import Stats, generate

FILTERS = {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.02}
OPTIONS = {
    "on the device": FILTERS,
    # Older versions of transformers penalise the padding's tokens too.
    "after a processor": {"repetition_penalty": 1.3, "suppress_tokens": [0, 2], **FILTERS},
    "after a warper that the core lacks": {"typical_p": 0.8, **FILTERS},
    "in lockstep": {"output_scores": True, **FILTERS},
}


def sample(inputs, **options):
    """The new tokens."""
    options = {"do_sample": True, "max_new_tokens": 30, "return_dict_in_generate": True, **options}
    return generate(tiny.model("llama"), **inputs, **options).sequences[:, -30:]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_any_drafter_width_or_batch(options):
    expected, stats = sample(BATCH, seed=5, nodes=0, **options), Stats()
    for own in [
        {},
        {"nodes": 20},
        {"drafter": hedging(expected), "nodes": 15, "stats": stats},
        {"assistant_model": tiny.model("llama"), "nodes": 5},
    ]:
        torch.manual_seed(len(own))
        assert torch.equal(sample(BATCH, seed=5, **own, **options), expected)
    assert stats.drafted > 40
    for request, (prompt, mask) in enumerate(zip(*BATCH.values(), strict=True)):
        alone = sample({"input_ids": prompt[mask == 1][None]}, seed=5 + request, **options)
        assert torch.equal(alone[0], expected[request])
    assert torch.equal(sample(BATCH, seed=torch.tensor([5, 6, 7]), **options), expected)
    assert not torch.equal(sample(BATCH, seed=6, **options), expected)


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1])
@pytest.mark.parametrize("options", ["on the device", "in lockstep"])
@torch.no_grad()
def test_the_text_is_that_of_accept_sampled_on_plain_logits(options, seed):
    text, lone = PROMPT, treespec.Tree([0], [0]).to(PROMPT)
    for _ in range(30):
        logits, position = tiny.model("llama")(text).logits[0, -1:], text.shape[1] - 1
        path = treespec.accept_sampled(lone, logits, seed=seed, position=position, **FILTERS)
        text = torch.cat([text, path.tokens[None]], 1)
    found = sample({"input_ids": PROMPT}, seed=seed, nodes=9, **OPTIONS[options])
    assert torch.equal(found, text[:, -30:])


def test_a_seed_keeps_the_distribution_and_leaves_torchs_generator_alone():
    model, stats = tiny.model("llama"), Stats()
    options = {"do_sample": True, "max_new_tokens": 4, "num_return_sequences": 1500}
    options |= {"temperature": 0.7, "top_k": 3, "top_p": 0.8}
    torch.manual_seed(0)
    plain, generator = model.generate(PROMPT, **options), torch.get_rng_state()
    found = generate(model, PROMPT, seed=0, nodes=5, stats=stats, **options)
    assert torch.equal(torch.get_rng_state(), generator)
    assert tiny.alike(plain, found) > 1e-3
    assert stats.drafted > 200


def test_kept_scores_are_those_after_the_warpers():
    options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, **FILTERS}
    config = hf.GenerationConfig(return_dict_in_generate=True, **options)
    model = tiny.model("llama")
    found, expected = generate(model, PROMPT, config, seed=1), model.generate(PROMPT, config)
    torch.testing.assert_close(found.scores, expected.scores)


def test_greedy_decoding_ignores_a_seed():
    model = tiny.model("llama")
    found = generate(model, PROMPT, hf.GenerationConfig(max_new_tokens=20), seed=3)
    assert torch.equal(found, model.generate(PROMPT, max_new_tokens=20))
