"""What a pass and a draft cost where no clock may be read."""

import numpy as np
import pytest
import torch
import transformers as hf

from bench.random_models import SIZES
from tests.decode.test_graphs import replayed  # noqa: F401
from tests.heads.test_decoding import TINY, load_target
from tests.hf import tiny
from tests.hf.tiny import PROMPT
from treespec.heads._drafting import HeadDrafts
from treespec.hf import Stats, generate, load_drafter
from treespec.planning._roofline import Machine, Roofline, Weights
from treespec.targets import _pricing
from treespec.targets._pricing import roofline_of, roofline_of_model

BYTES_ALONE = Machine(ridge=np.inf, packed_rows=np.inf)


@pytest.fixture
def bytes_alone(monkeypatch):
    for name in "CPU", "CPU_WITH_PAIRS", "OTHER_ACCELERATOR":
        monkeypatch.setattr(_pricing, name, BYTES_ALONE)


def without_weights(config, kind=hf.AutoModelForCausalLM):
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.bfloat16)
    return roofline_of_model(model, captured=True)


@pytest.mark.usefixtures("bytes_alone")
def test_a_pass_reads_the_experts_that_its_rows_pick():
    roofline = without_weights(hf.AutoConfig.for_model(**SIZES["Qwen3-30B-A3B"]))
    # It has 30.5 billion weights and uses 3.3 for a token, of which 0.31 are the embedding's.
    assert roofline.cost([1, 10**4]) / 2e9 == pytest.approx([3.04, 30.22], abs=0.02)
    assert roofline.times(16) == pytest.approx(6.5, abs=0.1)


@pytest.mark.parametrize(
    "family",
    ["mixtral", "gpt_oss", "llama4_text", "deepseek_v3", "granitemoe", "jetmoe", "aria_text"],
)
@pytest.mark.usefixtures("bytes_alone")
def test_each_familys_experts_are_found(family):
    assert without_weights(hf.AutoConfig.for_model(family)).times(1000) > 2


@pytest.mark.usefixtures("bytes_alone")
def test_a_dense_pass_reads_every_weight_but_the_embedding_and_an_encoder():
    roofline = without_weights(hf.AutoConfig.for_model(**SIZES["Qwen3-8B"]))
    assert roofline.cost([1, 64]) / 2e9 == pytest.approx(8.19 - 0.62, abs=0.01)
    config = hf.Gemma3Config()
    with_images = without_weights(config, hf.AutoModelForImageTextToText)
    assert with_images.cost(1) == without_weights(config.text_config).cost(1)


def test_rows_cost_more_once_a_packed_weight_must_be_unpacked():
    layer = torch.nn.Linear(64, 64, bias=False)
    layer.weight = torch.nn.Parameter(torch.zeros(64, 36, dtype=torch.uint8), requires_grad=False)
    metal, cuda = (
        roofline_of([layer], 0, None, torch.device(kind), torch.float16, True).times([8, 9])
        for kind in ("mps", "cuda")
    )
    assert metal[0] < 1.5 < 8 < metal[1]
    assert cuda[1] < 1.1


def test_a_small_model_on_a_gpu_has_more_free_rows_than_a_large_one():
    small, large = (
        Roofline([Weights(size, 2 * size)], 28, _pricing.CUDA_GRAPH).times(512)
        for size in (6 * 10**8, 8 * 10**9)
    )
    assert small < 1.6 < 2.5 < large


def test_a_mixture_of_experts_gets_narrower_trees(monkeypatch):
    """Both models get the same drafts, as sure as they are right, and only their costs differ."""
    model, rows = tiny.build("olmo").bfloat16(), []
    texts = generate(model, PROMPT, max_new_tokens=40, nodes=0)[:, 9:]
    for name in "Qwen3-8B", "Qwen3-30B-A3B":
        monkeypatch.setattr(_pricing, "OTHER_ACCELERATOR", _pricing.CUDA_GRAPH)
        roofline, stats = without_weights(hf.AutoConfig.for_model(**SIZES[name])), Stats()
        monkeypatch.setattr(
            "treespec.generation._parts.roofline_of_model", lambda *_, r=roofline: r
        )
        drafter = tiny.Oracle(texts, depths=(8,))
        generate(model, PROMPT, max_new_tokens=40, drafter=drafter, stats=stats)
        rows.append(stats.rows / stats.passes)
    assert rows[0] > 1.3 * rows[1]


@pytest.mark.parametrize(("head", "passes"), [("eagle3", 8), ("dflash", 2)])
@pytest.mark.filterwarnings("error:treespec decodes without CUDA")
@pytest.mark.usefixtures("bytes_alone", "replayed")
def test_a_head_is_charged_for_its_true_depth(monkeypatch, head, passes):
    model, charged = load_target(), []
    drafter, last_cost = load_drafter(TINY / head, model, lookup=False), HeadDrafts.last_cost
    monkeypatch.setattr("treespec.generation._parts.width_may_change_text", lambda *_: True)
    monkeypatch.setattr(
        HeadDrafts, "last_cost", lambda drafts: charged.append(last_cost(drafts)) or charged[-1]
    )
    for _ in range(2):  # The second call only replays.
        generate(model, PROMPT, max_new_tokens=4, drafter=drafter, cuda_graph=True)
    layers = (each for each in drafter._head.modules() if not isinstance(each, torch.nn.Embedding))
    own = sum(each.nbytes for layer in layers for each in layer.parameters(recurse=False))
    borrowed = model.lm_head.weight.nbytes * (not hasattr(drafter._head, "lm_head"))
    assert set(charged) == {passes * own + (passes - 1) * borrowed}
