"""Trained heads in the real SGLang. The tiny heads' target has no tokenizer."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf

import treespec.hf
from tests.sglang.jobs import ROOT, TREES, assert_equal, events, total
from treespec import Topology
from treespec.drafters import Merged

TINY, TOKENS, AGAIN = ROOT / "tests" / "heads" / "tiny", 48, 20
TARGET = {"model_path": str(TINY / "target"), "skip_tokenizer_init": True}
EXPECTED = json.loads((TINY / "eagle3.json").read_text())
SHAPE, PREFIX = EXPECTED["shapes"]["tree15"], EXPECTED["cases"][0]["new"][:40]
# The prompts share a prefix, which the later ones find in the radix cache.
PROMPTS = [[*PREFIX, 3 + at, 9, 30 - at] for at in range(12)]
JOB = {"prompts": PROMPTS, "tokens": TOKENS}
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}


def with_drafter(folder, **settings):
    own = {"speculative_draft_model_path": str(folder), "speculative_num_draft_tokens": 16}
    return TARGET | TREES | own | settings


def steps(answers):
    return [each["meta_info"]["spec_verify_ct"] for each in answers]


def steps_in_transformers(folder, prompts, tokens=TOKENS, **options):
    model = hf.AutoModelForCausalLM.from_pretrained(TINY / "target", dtype=torch.float32)
    counts, options = [], options | {"drafter": folder, "max_new_tokens": tokens}
    for prompt in prompts:
        stats, ids = treespec.hf.Stats(), torch.tensor([prompt])
        treespec.hf.generate(model, ids, attention_mask=ids >= 0, stats=stats, **options)
        counts.append(stats.passes - 1)
    return counts


@pytest.fixture(scope="module")
def plain(run):
    return run(TARGET, **JOB)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """The heads by name. DFlash2 is the tiny DFlash head, with added parts of small effect."""
    folder = shutil.copytree(TINY / "dflash", tmp_path_factory.mktemp("heads") / "dflash2")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"speculators_model_type": "dflash2"}))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    torch.manual_seed(0)
    for name in ("predecessor_codebook", "successor_codebook"):
        tensors[f"candidate_selector.{name}"] = torch.randn(64, 4) / 2
    tensors["candidate_selector.hidden_projection.weight"] = torch.randn(4, 64) / 8
    for at in range(config["transformer_layer_config"]["num_hidden_layers"]):
        for name in (f"layers.{at}.attention_conv", f"layers.{at}.mlp_conv"):
            tensors[f"{name}.base_kernel"] = torch.tensor([[1.0], [0.05]]).repeat(2, 1, 64)
            tensors[f"{name}.kernel_projection.weight"] = torch.randn(16, 64) / 200
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return {"eagle3": TINY / "eagle3", "dflash": TINY / "dflash", "dflash2": folder}


@pytest.mark.parametrize(
    ("head", "settings", "environment"),
    [
        ("eagle3", {}, RETRACTING),
        ("dflash2", {}, {}),
        ("dflash", {"tp_size": 2}, RETRACTING | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}),
    ],
    ids=["eagle3, retracted", "dflash2", "dflash, two ranks, retracted"],
)
def test_a_fixed_tree_takes_the_steps_of_generate(run, plain, heads, head, settings, environment):
    """With prefills in chunks, a shared prefix, and then prompts that hold earlier answers."""
    own = with_drafter(heads[head], chunked_prefill_size=16, **settings)
    found = run(own, environment, shape=SHAPE, again=AGAIN, **JOB)
    assert_equal(found, plain)
    assert max(len(step["running"]) for step in events(found["ranks"][0])) == 8
    assert total(found, "cached_tokens") >= 4 * len(PREFIX)
    assert (total(found, "num_retractions") > 0) == bool(environment)
    trees = [[step["trees"] for step in events(rank)] for rank in found["ranks"]]
    assert trees == trees[:1] * settings.get("tp_size", 1)

    shape, answers = Topology.from_choices(SHAPE), [each["output_ids"] for each in plain["answers"]]
    expected = steps_in_transformers(heads[head], PROMPTS, shape=shape)
    for ours, theirs, answer in zip(
        steps(found["answers"]), expected, found["answers"], strict=True
    ):
        # After a retraction the prefill emits a token, which shifts where the later steps start.
        assert abs(ours - theirs) <= 2 * answer["meta_info"]["num_retractions"]
    longer = [prompt + answer[:AGAIN] for prompt, answer in zip(PROMPTS, answers, strict=True)]
    expected = steps_in_transformers(heads[head], longer, TOKENS - AGAIN, shape=shape)
    for ours, theirs, answer in zip(steps(found["again"]), expected, found["again"], strict=True):
        assert answer["meta_info"]["cached_tokens"] > len(PROMPTS[0]) + AGAIN / 2
        assert abs(ours - theirs) <= 2 * answer["meta_info"]["num_retractions"]


def test_features_that_are_one_token_off_are_caught(run, plain):
    found = run(with_drafter(TINY / "eagle3"), shape=SHAPE, shifted=True, **JOB)
    assert_equal(found, plain)
    expected = steps_in_transformers(TINY / "eagle3", PROMPTS, shape=Topology.from_choices(SHAPE))
    assert sum(steps(found["answers"])) > sum(expected)
    assert sum(map(int.__ne__, steps(found["answers"]), expected)) >= 3


def test_a_head_and_lookup_together_and_an_abort(run, plain):
    found = run(with_drafter(TINY / "eagle3"), abort=True, **JOB)
    assert_equal(found, plain)
    expected = steps_in_transformers(TINY / "eagle3", PROMPTS, nodes=15)
    assert sum(steps(found["answers"])) < 1.1 * sum(expected)
    assert found["aborted"]["meta_info"]["finish_reason"]["type"] == "abort"
    assert found["ranks"][0][-1] == ["note_request_finished", []]


def test_a_head_that_is_timed_and_may_rest(run, plain):
    assert_equal(run(with_drafter(TINY / "eagle3"), timed=True, **JOB), plain)


def test_a_table_alone(run, plain, tmp_path):
    table = Merged()
    steps_in_transformers(table, PROMPTS, nodes=15)
    table.save(tmp_path / "lookup.safetensors")
    found = run(with_drafter(tmp_path), **JOB)
    assert_equal(found, plain)
    assert sum(steps(found["answers"])) < 0.7 * sum(steps_in_transformers(None, PROMPTS, nodes=15))


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"target_hidden_size": 32}, {}, "cannot draft with .* width is 32, not 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}, {}, "which SGLang does not capture"),
        ({}, {"enable_return_hidden_states": True}, "a head and returned hidden states"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(run, tmp_path, change, settings, cause):
    file = shutil.copytree(TINY / "eagle3", tmp_path / "head") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(RuntimeError, match=cause):
        run(with_drafter(file.parent, **settings), **JOB)
