"""The families that people deploy give plain decoding's tokens, logits and cache."""

import pytest
import torch
import transformers as hf

from tests.hf import families
from tests.hf.families import BY_CHAINS, BY_TREES, Decoys, check, check_calls, prompt
from tests.hf.planting import plant
from treespec.cpu import _kernels
from treespec.hf import Stats, generate
from treespec.targets._attention import OwnAttention, TreeAttention
from treespec.targets._indexer import TopKByRow
from treespec.targets._kv import LayerGroup
from treespec.targets._plain import PlainSteps
from treespec.targets._transformers import CACHE
from treespec.targets._tree import TreeTarget
from treespec.targets.exactness import _method, _probe

SCALED = {"no_rope_layers": [0] * 4, "floor_scale": 32}
SCALED |= {"layer_types": ["full_attention"] * 4}
pytestmark = pytest.mark.filterwarnings("error:treespec decodes")


def known(kinds):
    """Returns the model types that the installed transformers has. Older versions lack some."""
    return [kind for kind in kinds if kind in hf.CONFIG_MAPPING]


@pytest.mark.parametrize("kind", BY_TREES)
def test_by_trees(kind):
    check_calls(families.model(kind), "tree")


@pytest.mark.parametrize("kind", known([*BY_CHAINS, "bloom", "gpt_neo"]))
def test_by_chains(kind):
    check_calls(families.model(kind), "chain")


def test_chains_would_not_pass_for_trees():
    model, inputs, stats = families.model("bloom"), prompt(1, 7), Stats()
    drafter = Decoys(model.generate(**inputs, max_new_tokens=8)[:, 7:])
    generate(model, **inputs, max_new_tokens=8, drafter=drafter, nodes=20, stats=stats)
    assert (stats.method, "no position_ids" in stats.reason) == ("chain", True)
    assert stats.drafted < 0.4 * stats.tokens


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("xlm", "reads its whole text"),
        ("rwkv", "a custom kind of cache"),
        ("recurrent_gemma", "chain"),
        ("roformer", "differ from plain decoding's"),
    ],
)
def test_one_row_a_pass_with_a_warning(kind, cause):
    with pytest.warns(RuntimeWarning, match=f"without drafts, as .*{cause}"):
        check(families.model(kind), prompt(2, 9), "plain", 12, output_logits=True)


@pytest.mark.parametrize("kind", ["gemma4_text", "llama4_text", "qwen3_vl", "falcon_h1", "lfm2"])
def test_with_the_models_own_attention(kind):
    """Llama 4 falls back to chains: only packed rows can each be given their own cache index."""
    model = families.build(kind, "eager")
    check(model, prompt(3, 15), "chain" if kind == "llama4_text" else "tree")


def test_gemma_4s_norms_run_on_the_kernel_with_or_without_a_weight(monkeypatch):
    model, weights, norm = families.model("gemma4_text"), [], _kernels.rms_norm
    monkeypatch.setattr(_kernels, "rms_norm", lambda *a: weights.append(type(a[1])) or norm(*a))
    check(model, prompt(2, 9), output_logits=True)
    assert {*weights} == {torch.Tensor, torch.nn.Parameter}


def test_chunks_in_a_dense_mask():
    model = families.build("llama4_text", "eager", attn_temperature_tuning=False)
    check(model, prompt(3, 15), eos_token_id=[*range(10, 16)])


@pytest.mark.parametrize("batch", [1, 2])
def test_llama_4_scales_each_row_by_its_own_slot(batch):
    check(
        families.build("llama4_text", **SCALED), prompt(batch, 20), "tree", 50, output_logits=True
    )


@pytest.mark.parametrize(
    ("kind", "method", "settings", "function", "right", "wrong"),
    [
        ("llama4_text", "tree", {}, LayerGroup.left_in_chunk, "self.window -", "99 -"),
        ("llama4_text", "tree", {}, LayerGroup._chunk_starts, " - self._first_chunk", ""),
        (
            "llama4_text",
            "tree",
            SCALED,
            TreeTarget._length_to_report,
            "flat - t",
            "flat[0] + 0 * t",
        ),
        ("deepseek_v32", "chain", {}, TopKByRow._redo, "if later and", "if False and"),
    ],
    ids=["a tree across chunks", "chunks from the padding", "scaling by row", "ties by the pass"],
)
def test_a_planted_bug_is_caught(monkeypatch, kind, method, settings, function, right, wrong):
    model = families.build(kind, **settings)
    generate(model, **prompt(2, 15), max_new_tokens=1)  # Run the probe before planting.
    plant(monkeypatch, function, right, wrong)
    with pytest.raises(AssertionError):
        check(model, prompt(2, 15), method, 50, output_logits=True)


def test_a_pad_token_in_the_text_of_a_model_that_gives_it_no_position():
    model, inputs = families.model("m2m_100"), prompt(2, 15)
    assert model.config.pad_token_id in model.generate(**inputs, max_new_tokens=20)[:, 2:-2]
    check(model, inputs, "chain", output_logits=True)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoders_text_is_there_to_copy_from(kind):
    prompts = []

    class Noting(Decoys):
        def start(self, prompt):
            prompts.append(prompt)
            return super().start(prompt)

    inputs, options = prompt(2, 9), {"do_sample": True, "num_return_sequences": 2}
    drafter = Noting(torch.zeros(4, 4, dtype=torch.long))
    text = generate(families.model(kind), **inputs, **options, max_new_tokens=4, drafter=drafter)
    sources = [row[row != 0].tolist() for row in inputs["input_ids"].repeat_interleave(2, 0)]
    assert prompts == [a + b for a, b in zip(sources, text[:, :2].tolist(), strict=True)]


def test_an_unknown_model_is_probed_once(monkeypatch):
    model = families.build("olmo2")
    check(model, prompt(1, 7))
    monkeypatch.setattr(_probe, "_compare", None)
    check(model, prompt(1, 9))


def test_the_probe_sees_a_window_that_counts_rows():
    model = families.build("gpt_neo", attention_types=[[["global", "local"], 2]], window_size=40)
    model.config.attention_layers = ["unheard of"] * 4
    assert "differ from plain decoding's" in check(model, prompt(1, 45), "chain").reason


def test_the_probe_sees_a_model_that_counts_rows_late_in_a_text():
    model = families.build("llama4_text", **SCALED | {"floor_scale": 8192})

    class CountsRows(type(model.model.layers[0].self_attn)):
        def forward(self, *inputs, **options):
            states, weights = super().forward(*inputs, **options)
            return states * (1 + (options[CACHE].get_seq_length() > 8192)), weights

    for layer in model.model.layers:
        layer.self_attn.attn_temperature_tuning, layer.self_attn.__class__ = False, CountsRows
    check(model, prompt(1, 7), "chain")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("leak", [0, 0.003])
def test_the_probe_is_as_sharp_in_half_precision(dtype, leak):
    """The leak moves the logits by less than bfloat16's rounding does."""
    model = families.build("olmo2").to(dtype)

    class Leaky(type(model.model.norm)):
        def forward(self, states):
            return super().forward(states + leak * (states.roll(1, 1) - states))

    model.model.norm.__class__ = Leaky
    call = PlainSteps(model, prompt(1, 5)["input_ids"], model.generation_config, {})
    assert ("differ from" in _probe._fault(call, OwnAttention)) == bool(leak)
    assert {each.dtype for each in model.parameters()} == {dtype}


@pytest.mark.parametrize("kind", ["phi3", "olmo2", "qwen3_5_text"])
def test_rounding_is_not_taken_for_a_fault(kind):
    with torch.autocast("cpu"):
        generate(families.build(kind), **prompt(1, 7), max_new_tokens=3, stats=(mixed := Stats()))
    model = families.build(kind).bfloat16()
    generate(model, **prompt(1, 7), max_new_tokens=3, stats=(half := Stats()))
    assert mixed.method == half.method == "tree"


@pytest.mark.parametrize("attention", [OwnAttention, TreeAttention])
@pytest.mark.parametrize("kind", sorted(_method.KNOWN))
def test_every_known_model_would_pass_the_probe(kind, attention):
    model, inputs = families.model(kind), prompt(2, 5)
    call = PlainSteps(model, inputs.pop("input_ids"), model.generation_config, inputs)
    assert _probe._fault(call, attention) == ""
