"""With `seed=`, one seed gives one text."""

from functools import cache

import pytest
import torch
import transformers as hf

import treespec
from tests.decode.test_graphs import graphs, replayed  # noqa: F401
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


# The ends of a batch's texts, as the first release gave them.
RELEASED = [
    [[17, 1, 20, 21, 19, 6, 19, 18], [10, 8, 10, 14, 6, 13, 10, 6]],
    [[18, 15, 6, 17, 4, 6, 12, 1], [4, 9, 18, 21, 10, 15, 10, 3]],
    [[23, 3, 19, 1, 4, 3, 7, 13], [18, 6, 13, 2, 9, 1, 21, 19]],
]
ORDINARY = [
    {},
    {"temperature": 0.6, "top_k": 5},
    {"top_k": 0, "top_p": 0.7, "repetition_penalty": 1.4},
    {"repetition_penalty": 0.7, **FILTERS},
    {"top_k": 3, "stop_strings": ["n", "fi"], "tokenizer": tiny.tokenizer()},
    {"top_k": 3, "eos_token_id": [13, 17]},
]


@pytest.mark.filterwarnings("error:treespec decodes")
@pytest.mark.parametrize("options", ORDINARY)
@pytest.mark.parametrize("graphed", [False, True])
def test_torchs_seed_gives_two_calls_in_a_row_plain_decodings_texts(options, graphed, graphs):  # noqa: F811
    model, prompt, stats = graphs.model("llama"), PROMPT.to(graphs.device), Stats()
    options = {"do_sample": True, "max_new_tokens": 16, **options}
    torch.manual_seed(0)
    expected = [model.generate(prompt, **options) for _ in range(2)]
    following = torch.rand(3, device=graphs.device)
    torch.manual_seed(0)
    for text in expected:
        drafter = hedging(torch.nn.functional.pad(text[:, 9:], (0, 4), value=1))
        own = {"drafter": drafter, "nodes": 8, "stats": stats, "cuda_graph": graphed}
        assert torch.equal(generate(model, prompt, **options, **own), text)
    assert torch.equal(torch.rand(3, device=graphs.device), following)
    assert stats.drafted or stats.passes <= 4


@pytest.mark.parametrize("graphed", [False, True])
def test_released_seeds_keep_their_texts(graphed, replayed, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiny, "varied", lambda model: model)  # as when the texts were recorded
    monkeypatch.setattr(tiny, "model", cache(tiny.build))
    options = {"repetition_penalty": 1.3, "nodes": 6, "cuda_graph": graphed, **FILTERS}
    inputs = {name: each[[0, 0]] for name, each in BATCH.items()}
    tiny.model("llama")  # Building it seeds torch.
    torch.manual_seed(4)
    texts = [sample(inputs, **options, **own)[:, -8:].tolist() for own in ({}, {}, {"seed": 4})]
    assert texts == RELEASED
