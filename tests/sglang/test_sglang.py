"""The plug-in in the real SGLang, on the CPU: ``make test-sglang``."""

import re
import socket
import time

import openai
import pytest
import torch
import transformers as hf

from tests.sglang.jobs import (
    MODEL,
    NGRAM,
    ROOT,
    TREES,
    WIDTH,
    assert_equal,
    engine,
    events,
    texts,
    total,
    truths,
)


@pytest.fixture(scope="module")
def plain(run):
    return run({})


@pytest.fixture(scope="module")
def drafted(run):
    return run(TREES, abort=True)


def test_true_tokens_behind_wrong_siblings(run, plain):
    found = run(TREES, truths=truths(plain))
    assert_equal(found, plain)
    assert total(found, "completion_tokens") > 3.5 * total(found, "spec_verify_ct")
    assert max(len(step["running"]) for step in events(found["ranks"][0])) == 8


def test_a_causal_mask_in_place_of_the_trees_is_caught(run, plain):
    found = run(TREES, truths=truths(plain), causal=True, tokens=24)
    assert texts(found) != [text[:24] for text in texts(plain)]


def test_our_drafter_gives_the_same_text_in_fewer_steps_than_ngram(run, plain, drafted):
    rival = run(NGRAM)
    for side in (drafted, rival):
        assert_equal(side, plain)
        assert side["settings"]["speculative_num_draft_tokens"] == WIDTH
    ours, theirs = (total(side, "spec_verify_ct") for side in (drafted, rival))
    print(f"\n{total(plain, 'completion_tokens')} tokens: {ours} steps, and {theirs} with NGRAM")
    assert ours < theirs
    assert drafted["settings"]["disable_overlap_schedule"]


def test_a_finished_or_aborted_request_frees_its_state(drafted):
    (rank,) = drafted["ranks"]
    assert drafted["aborted"]["meta_info"]["finish_reason"]["type"] == "abort"
    assert events(rank)[-1]["held"] == ["aborted"]
    assert all(step["held"] == step["running"] for step in events(rank))
    assert rank[-1] == ["note_request_finished", []]


def test_a_retracted_request_frees_its_state_and_goes_on(run, plain):
    often = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
    found = run(TREES, often, truths=truths(plain))
    assert_equal(found, plain)
    assert total(found, "num_retractions") > 0
    assert all(step["held"] == step["running"] for step in events(found["ranks"][0]))


def test_at_a_breadth_of_one_it_drafts_chains(run, plain):
    found = run(TREES | {"speculative_ngram_max_bfs_breadth": 1}, causal=True)
    assert_equal(found, plain)
    assert total(found, "completion_tokens") > 2 * total(found, "spec_verify_ct")


def test_every_rank_verifies_the_same_trees(run, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=128, initializer_range=0.1)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    settings = {"model_path": str(tmp_path), "skip_tokenizer_init": True}
    prompts = [[3 + at, 5, 7, 3, 5, 9] for at in range(8)]
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    found = run(settings | TREES | {"tp_size": 2}, cores, prompts=prompts)
    assert_equal(found, run(settings, prompts=prompts))
    first, second = ([step["trees"] for step in events(rank)] for rank in found["ranks"])
    assert first == second
    assert total(found, "completion_tokens") > 1.1 * total(found, "spec_verify_ct")


@pytest.mark.parametrize(
    ("settings", "job", "cause"),
    [
        ({}, {"release": "1.1.0"}, r"needs SGLang 1\.0\.x, and this is 1\.1\.0"),
        ({"speculative_ngram_external_corpus_path": "a.jsonl"}, {}, "with an external corpus"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_the_start(run, settings, job, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(TREES | settings, **job)


def test_the_manuals_command_serves_the_same_text_over_http(model, plain, tmp_path):
    command = re.search(r"^sglang .*", (ROOT / "docs" / "serving.md").read_text(), re.MULTILINE)[0]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"command": command.replace(MODEL, model).split(), "settings": {"port": port}}
    with engine(tmp_path, job) as process:
        deadline = time.monotonic() + 600
        while "ready to roll" not in (log := (tmp_path / "log").read_text()):
            assert process.poll() is None, log
            assert time.monotonic() < deadline, log
            time.sleep(1)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        options = {"prompt": plain["prompts"][2], "max_tokens": 96, "temperature": 0}
        answer = client.completions.create(model=model, **options)
    assert answer.choices[0].text == plain["answers"][2]["text"]
    assert list(tmp_path.glob("*.events"))
