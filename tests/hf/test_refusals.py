import runpy

import pytest
import transformers as hf

from tests.hf import tiny
from tests.hf.tiny import PROMPT, Recorder
from treespec import TreeShape, drafters, targets
from treespec.hf import generate, tree_decoding
from treespec.targets._transformers import CACHE


def assert_refused(model, cause, error=ValueError, **options):
    passes, streamer = [], Recorder()
    with (
        model.register_forward_pre_hook(lambda *_: passes.append(1)),
        pytest.raises(error, match=cause),
    ):
        generate(model, PROMPT, max_new_tokens=20, **{"streamer": streamer} | options)
    assert not passes
    assert "streamer" in options or streamer.calls.count("end") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2, "streamer": None}, "beam search"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "contrastive search"),
        ({"cache_implementation": "offloaded_static"}, "offloaded"),
        ({CACHE: hf.StaticCache(tiny.model("llama").config, 27)}, "27 slots.* need 28"),
        ({"seed": -1}, "seed must be in 0"),
        ({"seed": 2**64}, "seed must be in 0"),
        ({"seed": [1, 2]}, "one for each of 1, got 2"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"assistant_ensemble_weight": 0.5}, "assistant_ensemble_weight"),
        ({"speculation_type": "dflash"}, "speculation_type"),
        ({"assistant_tokenizer": "another"}, "assistant_tokenizer"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"token_healing": True}, "token_healing"),
        ({"nodes": -1}, "nodes must be"),
        ({"shape": TreeShape([1]), "drafter": drafters.Merged()}, "cannot be combined"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_options_that_cannot_be_exact(options, cause):
    assert_refused(tiny.model("llama"), cause, **options)


def test_options_of_the_wrong_type():
    assert_refused(tiny.model("llama"), "drafter must be", TypeError, drafter=drafters.Merged)
    assert_refused(tiny.model("llama"), "shape must be", TypeError, shape=[1, 2])
    assert_refused(tiny.model("llama"), "cuda_graph must be", TypeError, cuda_graph="yes")
    for seed in (1.5, True, "7", [None]):
        assert_refused(tiny.model("llama"), "seed must be an integer", TypeError, seed=seed)


def test_flash_attention():
    model = tiny.build("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert_refused(model, "flash_attention_2")


def test_a_draft_model_that_takes_no_trees():
    draft = tiny.build("bloom", "eager")
    assert_refused(tiny.model("llama"), "draft model: .* no position", assistant_model=draft)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"assistant_tokenizer": "another"}, "assistant_tokenizer"),
        ({"generation_config": hf.GenerationConfig(cache_implementation="paged")}, "paged"),
        ({"assistant_ensemble_weight": 0.5}, "assistant_ensemble_weight"),
    ],
)
def test_options_that_transformers_would_drop(options, cause):
    with pytest.raises(ValueError, match=f"tree decoding cannot take.* {cause}"):
        tiny.model("llama").generate(PROMPT, custom_generate=tree_decoding, **options)


def test_an_old_transformers_is_named(monkeypatch):
    # By name, since transformers replaces its own module when it first loads a model's code.
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"transformers 5\.19 or newer, and this is 4\.57\.1"):
        runpy.run_path(targets.__file__)
