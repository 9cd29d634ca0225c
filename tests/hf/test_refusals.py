import pytest
import torch
import transformers as hf

from tests.hf import tiny
from tests.hf.tiny import PROMPT, Recorder
from treespec import TreeShape, drafters
from treespec.hf import _probe, generate
from treespec.modeling._attention import OwnAttention, TreeAttention


def assert_refused(model, cause, error=ValueError, works=False, **options):
    passes, streamer = [], Recorder()
    hook = model.register_forward_pre_hook(lambda *_: passes.append(1))
    with pytest.raises(error, match=cause):
        generate(model, PROMPT, max_new_tokens=20, **{"streamer": streamer} | options)
    hook.remove()
    assert works or not passes
    assert "streamer" in options or streamer.calls.count("end") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2, "streamer": None}, "beam search"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "contrastive search"),
        ({"cache_implementation": "offloaded_static"}, "offloaded"),
        ({"cache": hf.StaticCache(tiny.model("llama").config, 27)}, "27 slots.* need 28"),
        ({"seed": -1}, "seed must be in 0"),
        ({"seed": 2**64}, "seed must be in 0"),
        ({"seed": [1, 2]}, "one for each of 1, got 2"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"inputs_embeds": torch.zeros(1, 9, 32)}, "inputs_embeds"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"token_healing": True}, "token_healing"),
        ({"nodes": -1}, "nodes must be"),
        ({"shape": TreeShape([1]), "drafter": drafters.Merged()}, "cannot come with one"),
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


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mamba", {}, "cannot follow a tree"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("mpt", {}, "no position_ids"),
        ("bloom", {}, "no position_ids"),
        (
            "llama",
            {
                "max_position_embeddings": 16,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
            },
            "RoPE",
        ),
    ],
)
def test_models_that_cannot_be_exact(family, settings, cause):
    assert_refused(tiny.build(family, "eager", **settings), cause)


def test_flash_attention_and_encoder_decoders():
    model = tiny.build("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert_refused(model, "flash_attention_2")
    assert_refused(
        hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, num_layers=1)), "encoder-decoder"
    )


def test_local_attention_is_refused_by_name_and_also_by_its_logits():
    settings = {"attention_types": [[["global", "local"], 1]], "window_size": 40, "num_layers": 2}
    model = tiny.build("gpt_neo", "eager", **settings)
    assert_refused(model, "local attention")
    model.config.attention_layers = ["unheard of"] * 2
    assert_refused(model, "differ from those for a chain", works=True)


def test_long_rope_is_exact_on_either_side_of_its_switch_and_refused_across_it():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.build("llama", max_position_embeddings=64, rope_parameters=rope)
    text = torch.arange(1, 21)[None]
    padded = (torch.arange(20) >= 17).long()[None]
    for mask, new_tokens in ((text * 0 + 1, 20), (padded, 14)):
        options = {"attention_mask": mask, "max_new_tokens": new_tokens}
        assert torch.equal(
            generate(model, text, **options, nodes=9), model.generate(text, **options)
        )
    for mask, new_tokens in ((padded, 15), (torch.cat([text * 0 + 1, padded]), 2)):
        with pytest.raises(ValueError, match="longrope"):
            generate(model, text.expand_as(mask), attention_mask=mask, max_new_tokens=new_tokens)


@pytest.mark.parametrize("family", ["phi3", "olmo2", "gpt_neox"])
def test_rounding_is_not_taken_for_a_fault(family):
    with torch.autocast("cpu"):
        assert generate(tiny.build(family, hidden_size=256), PROMPT, max_new_tokens=2).shape == (
            1,
            11,
        )
    model = tiny.build(family, hidden_size=256).bfloat16()
    assert generate(model, PROMPT, max_new_tokens=2).shape == (1, 11)


@pytest.mark.parametrize("family", ["phi3", "olmo2", "gpt_neox"])
def test_an_unknown_model_is_checked_once(family, monkeypatch):
    model = tiny.build(family)
    expected = model.generate(PROMPT, max_new_tokens=30)
    assert torch.equal(generate(model, PROMPT, max_new_tokens=30, nodes=9), expected)
    monkeypatch.setattr(_probe, "_tree_against_chain", None)
    assert torch.equal(generate(model, PROMPT, max_new_tokens=30), expected)


@pytest.mark.parametrize("attention", [OwnAttention, TreeAttention])
@pytest.mark.parametrize("family", sorted(_probe.KNOWN))
def test_every_known_model_would_pass_the_check(family, attention):
    with torch.no_grad():
        assert _probe._tree_against_chain(tiny.model(family), attention)[0] < 1e-5
