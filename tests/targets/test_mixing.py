"""No drafted row affects another row, whether by quantisation, expert capacity or a NaN."""

import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.hf import families, replay
from tests.hf.comparing import compare
from tests.hf.families import Decoys, check, prompt
from tests.hf.planting import plant
from treespec.decode._runner import Runner
from treespec.drafters import Draft
from treespec.hf import Stats, generate
from treespec.targets import _models

WIDE = {"hidden_size": 64, "intermediate_size": 128}


def with_bitsandbytes(folder, **settings):
    families.build("llama", **WIDE).save_pretrained(folder)
    config = hf.BitsAndBytesConfig(**settings)
    load = hf.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, device_map="cpu", quantization_config=config)


@pytest.fixture
def torchao(monkeypatch):
    """Imports torchao from the separate folder into which the Makefile installs it."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "torchao"))
    return pytest.importorskip("torchao.quantization")


def test_llm_int8_gets_no_drafts(tmp_path):
    model = with_bitsandbytes(tmp_path, load_in_8bit=True)
    with pytest.warns(RuntimeWarning, match="scales all rows of a pass together"):
        check(model, prompt(2, 9), "plain", 12, output_logits=True)


def test_four_bit_weights_keep_their_trees(tmp_path, monkeypatch):
    # On a CPU with bfloat16 instructions, bitsandbytes rounds even float32 inputs to bfloat16.
    # The logits of two plain passes then differ by up to 0.1, which could hide a fault.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    model = with_bitsandbytes(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    check(model, prompt(2, 9), output_logits=True)


def test_four_bit_weights_keep_their_trees_on_the_cpus_own_kernel(tmp_path):
    """Its rounding could tip a token, so both sides are held to one text, and logits compared."""
    model = with_bitsandbytes(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    texts = model.generate(**(inputs := prompt(2, 9)), max_new_tokens=31, min_new_tokens=31)
    options = {"prefix_allowed_tokens_fn": lambda at, ids: [texts[at, len(ids)]]}
    options["output_logits"] = True
    stats, _ = compare(model, inputs, options.copy, make=Decoys, atol=0.1, nodes=20)
    assert (stats.method, stats.drafted >= 0.4 * stats.tokens) == ("tree", True)


def test_torchaos_weights_keep_their_trees(torchao):
    model = families.build("llama", **WIDE)
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    assert type(model.lm_head.weight) is not torch.nn.Parameter
    check(model, prompt(2, 9), output_logits=True)


@pytest.mark.parametrize(("scales", "method"), [("PerRow", "tree"), ("PerTensor", "plain")])
@pytest.mark.filterwarnings("ignore:treespec decodes")
def test_activation_scales_by_row_or_over_a_pass(torchao, scales, method):
    model, stats = families.build("llama", **WIDE), Stats()
    config = torchao.Int8DynamicActivationInt8WeightConfig(granularity=getattr(torchao, scales)())
    torchao.quantize_(model, config)
    generate(model, **prompt(1, 9), max_new_tokens=3, stats=stats)
    assert stats.method == method


def test_an_observer_gets_no_drafts():
    model = families.build("llama")
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.ao.quantization.FakeQuantize())
    with pytest.warns(RuntimeWarning, match="fake quantisation"):
        generate(model, **prompt(1, 9), max_new_tokens=3)
    model.apply(torch.ao.quantization.disable_observer)
    generate(model, **prompt(1, 9), max_new_tokens=3, stats=(stats := Stats()))
    assert stats.method == "tree"


def check_experts():
    sizes = {"vocab_size": families.VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 32}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2, "num_heads": 4, "num_experts": 2}
    sizes |= {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2}
    config = hf.SwitchTransformersConfig(
        **sizes, expert_capacity=4, decoder_start_token_id=0, eos_token_id=None
    )
    torch.manual_seed(0)
    model = hf.SwitchTransformersForConditionalGeneration(config).eval()
    return check(model, prompt(1, 7), "chain", output_logits=True)


def test_a_chain_stays_within_an_experts_capacity(monkeypatch):
    assert check_experts().drafted
    plant(monkeypatch, _models.expert_capacity, '"expert_capacity", None', '"other", None')
    with pytest.raises(AssertionError):
        check_experts()


POISON = 1


class Poisoner(Decoys):
    """Some drafts end with a token whose embedding is NaN."""

    def propose(self, nodes):
        draft = super().propose(nodes)
        tokens = [each + (each == POISON) for each in draft.tokens]
        tokens[-1] = POISON if self.turn % 6 == 2 else tokens[-1]
        return Draft(tokens, draft.parents, [0] * len(tokens))


def check_nan(kind, attention=None, own=(), **options):
    model = families.build(kind, attention, tie_word_embeddings=False)
    generate(model, **prompt(2, 9), max_new_tokens=1)  # Run the probe before adding the NaN.
    with torch.no_grad():
        model.get_input_embeddings().weight[POISON] = torch.nan
        model.get_output_embeddings().weight[POISON] = 0

    def make(texts):
        assert POISON not in texts
        return Poisoner(texts, kind != "bloom")

    own = {"nodes": 30, "atol": families.ROUNDING, **dict(own)}
    stats, _ = compare(model, prompt(2, 9), lambda: options, 16, make, **own)
    assert (stats.method, stats.drafted > 0) == ("chain" if kind == "bloom" else "tree", True)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [("llama", None), ("exaone4", "eager"), ("bloom", None), ("qwen3_5_text", None)],
)
@pytest.mark.parametrize("options", [{}, {"output_logits": True, "do_sample": True, "top_k": 4}])
def test_a_rejected_rows_nan_reaches_no_other_row(kind, attention, options):
    check_nan(kind, attention, **options)


@pytest.mark.filterwarnings("error:treespec decodes")
def test_a_nan_in_a_graph(monkeypatch):
    replay.install(monkeypatch)
    check_nan("exaone4", "eager", {"cuda_graph": True})


def test_a_mask_alone_would_let_a_nan_through(monkeypatch):
    plant(monkeypatch, Runner._inspect, "tree.width == 1", "True")
    with pytest.raises(AssertionError):
        check_nan("exaone4", "eager")
