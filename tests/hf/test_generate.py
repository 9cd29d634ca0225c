"""Whatever is asked for, the output is that of `model.generate`."""

import pytest
import torch
import transformers as hf

import treespec.hf
from tests.hf import tiny
from tests.hf.comparing import INPUTS, OPTIONS, compare, hedging
from tests.hf.tiny import BATCH, PROMPT, Oracle, Recorder
from treespec import drafters
from treespec.decode._devices import kernel_problem
from treespec.hf import Stats, generate


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mistral", "gemma3_text"])
def test_every_option(family, inputs, options):
    compare(tiny.model(family), INPUTS[inputs], OPTIONS[options], make=hedging, nodes=15)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.long
def test_every_known_family_with_the_default_drafter(family, attention, inputs):
    model = tiny.model(family, attention)
    compare(model, INPUTS[inputs], new_tokens=50, drafts=False)
    assert compare(model, INPUTS[inputs], new_tokens=50, nodes=12)[0].drafted


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mistral", "gemma3_text"])
def test_one_request_samples_the_same_text_from_the_same_seed(family):
    def options():
        return {"do_sample": True, "temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.02}

    stats, _ = compare(tiny.model(family), INPUTS["single"], options, make=hedging, nodes=15)
    assert stats.tokens_per_pass > 4
    assert compare(tiny.model(family), INPUTS["single"], options, make=hedging, nodes=8)[0].drafted


def test_batched_sampling_keeps_the_distribution():
    model, stats = tiny.model("llama"), Stats()
    options = {"do_sample": True, "top_k": 2, "max_new_tokens": 5, "num_return_sequences": 1500}
    torch.manual_seed(0)
    plain = model.generate(PROMPT, **options)
    assert tiny.alike(plain, generate(model, PROMPT, nodes=5, stats=stats, **options)) > 1e-3
    assert stats.drafted > 500


@pytest.mark.parametrize(
    ("settings", "passes", "last_rows"),
    [
        ({}, 5, "on the spine"),
        ({"spine": False, "hedge": True}, 5, "off the spine"),
        ({"spine": False}, 21, "none"),
        ({"depths": (0,)}, 21, "none"),
        ({"spine": False, "wrong": -1}, 21, "none"),
        ({"spine": False, "wrong": tiny.VOCABULARY}, 21, "none"),
    ],
)
def test_any_drafter_gives_the_same_text(settings, passes, last_rows):
    model, inputs = tiny.model("llama"), INPUTS["single"]
    stats, oracle = compare(
        model,
        inputs,
        new_tokens=21,
        make=lambda t: Oracle(t, **settings),
        nodes=8,
        drafts=passes < 21,
    )
    assert (stats.passes, stats.tokens, stats.drafted) == (passes, 21, 21 - passes)
    assert (oracle.paths[0] == [0]) == (last_rows == "none")
    assert (oracle.paths[0][1:2] == [2]) == (last_rows == "off the spine")


@pytest.mark.parametrize("new_tokens", [1, 2, 3])
def test_an_accepted_path_is_cut_at_the_length_limit(new_tokens):
    stats, _ = compare(tiny.model("llama"), INPUTS["single"], dict, new_tokens, Oracle, nodes=8)
    assert (stats.tokens, stats.passes) == (new_tokens, min(new_tokens, 2))


@pytest.mark.parametrize("rule", ["end token", "stop string"])
def test_a_stop_inside_an_accepted_path(rule):
    model = tiny.model("llama")
    text = model.generate(PROMPT, max_new_tokens=9, no_repeat_ngram_size=1)[:, PROMPT.shape[1] :]
    stop = {"eos_token_id": int(text[0, 2])}
    if rule == "stop string":
        stop = {
            "stop_strings": tiny.tokenizer().decode(text[0, 1:3]),
            "tokenizer": tiny.tokenizer(),
        }
    options = {"no_repeat_ngram_size": 1, **stop}
    stats, _ = compare(model, INPUTS["single"], options.copy, 9, lambda _: Oracle(text), nodes=8)
    assert (stats.tokens, stats.passes) == (3, 2)


@pytest.mark.parametrize("inputs", INPUTS)
def test_decoding_up_to_the_models_last_position(inputs):
    def too_deep(texts):
        return Oracle(torch.cat([texts, texts], 1), depths=(7,))

    new_tokens = 65 - INPUTS[inputs]["input_ids"].shape[1]
    compare(tiny.model("gpt2"), INPUTS[inputs], dict, new_tokens, too_deep, nodes=20)


def test_requests_move_at_their_own_speeds():
    stats, _ = compare(tiny.model("llama"), BATCH, new_tokens=21, make=hedging, nodes=15)
    assert (stats.passes, stats.tokens) == (11, 63)
    assert stats.rows < 3 * 10 * 8


def test_a_time_limit_stops_the_text():
    assert compare(tiny.model("llama"), BATCH, lambda: {"max_time": 0.0})[0].passes == 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["greedy", "penalties"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_on_cuda_without_graphs(family, options):
    model = tiny.build(family).cuda()
    compare(model, BATCH, OPTIONS[options], make=hedging, nodes=15, cuda_graph=False)
    compare(model, BATCH, OPTIONS[options], cuda_graph=False)


@pytest.mark.parametrize("kind", [drafters.SuffixLookup, drafters.TokenRecycling, drafters.Merged])
def test_a_kept_drafter_learns_from_earlier_requests(kind):
    model, drafter = tiny.model("llama"), kind()
    cold, warm = (
        compare(model, INPUTS["single"], make=lambda _: drafter, nodes=15)[0] for _ in range(2)
    )
    assert warm.passes < 0.7 * cold.passes


def test_tree_decoding_in_transformers_own_calls():
    model, streams, stats = tiny.model("llama"), (Recorder(), Recorder()), Stats()
    own = {"custom_generate": treespec.hf.tree_decoding, "nodes": 6, "stats": stats}
    expected = model.generate(PROMPT, max_new_tokens=30, streamer=streams[0])
    assert torch.equal(
        model.generate(PROMPT, max_new_tokens=30, streamer=streams[1], **own), expected
    )
    assert streams[0].calls == streams[1].calls
    pipeline = hf.pipeline("text-generation", model, tokenizer=tiny.tokenizer(), device="cpu")
    options = {"max_new_tokens": 30, "do_sample": False}
    assert pipeline("abcabc", **options, **own) == pipeline("abcabc", **options)
    assert stats.tokens == 60


def test_a_seed_fixes_a_sampled_batch_at_any_width():
    texts = []
    for nodes in (0, 3, 20):
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 2, "max_new_tokens": 30, "nodes": nodes}
        texts.append(generate(tiny.model("llama"), **BATCH, **options).tolist())
    assert texts[0] == texts[1] == texts[2]


def test_a_callers_stop_strings_replace_the_configured_ones():
    tokenizer = tiny.tokenizer()
    options = {"stop_strings": list("abcdefghijkl"), "tokenizer": tokenizer}
    options["stopping_criteria"] = [hf.StopStringCriteria(tokenizer, "xxxx")]
    assert (
        compare(tiny.model("llama"), INPUTS["single"], options.copy, make=hedging)[0].tokens == 30
    )


def test_the_loop_ignores_torchs_default_device():
    model = tiny.model("llama")
    expected = model.generate(PROMPT, max_new_tokens=20)
    with torch.device("meta"):
        found = generate(model, PROMPT, max_new_tokens=20, nodes=5)
    assert torch.equal(found, expected)
    assert not kernel_problem(model.device)
    assert kernel_problem(torch.device("meta"))


def test_without_a_cache():
    model = tiny.model("llama")
    options = {"max_new_tokens": 20, "use_cache": False}
    assert torch.equal(generate(model, PROMPT, **options), model.generate(PROMPT, **options))
