"""Trees through the gated delta rule, Mamba-2 and convolutions."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from tests.hf import families, replay
from tests.hf.comparing import OPTIONS, compare
from tests.hf.families import HYBRIDS, ROUNDING, Decoys, check, prompt
from tests.hf.planting import plant
from treespec import TreeShape
from treespec.decode._batch import Batch
from treespec.decode._graphs import Graphs
from treespec.hf import Engine, Stats, disable, generate
from treespec.targets._cache import Loan
from treespec.targets._transformers import CACHE
from treespec.targets.recurrent import _convolution, _delta_rule, _mamba2
from treespec.targets.recurrent._linear import LinearAttention
from treespec.targets.recurrent._paths import Paths

KINDS = ["qwen3_5_text", "falcon_h1", "lfm2"]  # one for each kind of layer
ENDS = [*range(10, 16)]
pytestmark = pytest.mark.filterwarnings("error:treespec decodes")


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_padded_batch_over_three_turns(kind):
    """The requests stop at different times, so the shorter ones' caches have to catch up."""
    model, inputs = families.model(kind), prompt(3, 9)
    cache = hf.DynamicCache(config=model.config)
    for _ in range(3):
        options = {"eos_token_id": ENDS, "min_new_tokens": 5, CACHE: cache}
        check(model, inputs, "tree", 16, **options)
        text = generate(model, **inputs, **options, max_new_tokens=16, nodes=5)
        text = torch.cat([text, text[:, 4:7]], 1)
        mask = inputs["attention_mask"]
        mask = torch.nn.functional.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1)
        inputs = {"input_ids": text, "attention_mask": mask}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option(option):
    model = families.build("qwen3_5_text", vocab_size=24)
    inputs = {name: each % 24 for name, each in prompt(3, 9).items()}
    compare(model, inputs, OPTIONS[option], 20, Decoys, ROUNDING, nodes=20)


def stop_inside_a_path(kind, batch):
    """Stopping criteria run after the step, when the recurrent state is already past the stop."""
    model, inputs = families.model(kind), prompt(batch, 9)
    texts = model.generate(**inputs, max_new_tokens=30)[:, 9:]

    class Stop(hf.StopStringCriteria):
        def __init__(self):
            pass

        def __call__(self, input_ids, scores):
            return input_ids[:, -1] == texts[0, 6]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf, "StopStringCriteria", Stop)
        options = {"stopping_criteria": [Stop()], "eos_token_id": 0}
        compare(model, inputs, options.copy, 30, lambda _: Decoys(texts), ROUNDING, nodes=20)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_that_went_past_a_stop_is_read_again(kind, batch):
    stop_inside_a_path(kind, batch)


def test_without_reading_again_that_state_is_wrong(monkeypatch):
    plant(monkeypatch, Loan.rewind, "if not self.recurrent", "if True")
    with pytest.raises(AssertionError, match="not close"):
        stop_inside_a_path("lfm2", 1)


@pytest.mark.parametrize("kind", ["qwen3_next", "falcon_h1", "lfm2"])
def test_an_engines_free_slots_take_no_work(kind, monkeypatch):
    model, texts = families.model(kind), prompt(1, 9)["input_ids"].view(3, 3)
    engine, spans, start = Engine(model, max_batch=5, nodes=3), set(), Paths.__init__
    counts = 6, 30, 6
    requests = [engine.add(t, max_new_tokens=n) for t, n in zip(texts, counts, strict=True)]

    def note(paths, *arguments):
        start(paths, *arguments)
        spans.add((paths.slots.start, len(paths.requests)))

    monkeypatch.setattr(Paths, "__init__", note)
    while engine.busy:
        engine.step()
    for request, text, count in zip(requests, texts, counts, strict=True):
        assert request.tokens == model.generate(text[None], max_new_tokens=count)[0, 3:].tolist()
    assert (1, 1) in spans


def test_a_model_with_no_attention():
    families.check_calls(families.model("mamba2"), "tree")


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_prompt_no_cache_and_a_static_one(kind):
    model = families.build(kind)
    check(model, prompt(1, 1), output_logits=True)
    check(model, prompt(2, 9), use_cache=False)
    check(model, prompt(2, 9), cache_implementation="static")


def test_mambas_step_size_is_not_clamped():
    """transformers clamps the step size in a pass over several rows, but not in a plain step."""
    model = families.build("falcon_h1", time_step_limit=(0.5, 0.6))
    check(model, prompt(1, 7), output_logits=True)


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.2}])
@pytest.mark.parametrize("kind", KINDS)
def test_under_graphs(kind, options, monkeypatch):
    replay.install(monkeypatch)
    check(families.model(kind), prompt(3, 9), own={"cuda_graph": True}, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, "gemma4_text", "llama4_text", "qwen3_vl"])
def test_on_a_gpu(kind):
    check(families.build(kind).cuda(), prompt(3, 9))


@pytest.mark.parametrize(
    ("kind", "function", "right", "wrong"),
    [
        ("lfm2", _convolution.convolve, "size + last", "size + last.clamp(min=0)"),
        ("lfm2", _convolution.convolve, "windows[:, size:,", "windows[:1, size:,"),
        ("qwen3_next", _delta_rule.delta_rule, "beta * layer.weights(k)", "0 * layer.weights(k)"),
        ("falcon_h1", _mamba2.scan, "dt * A.float()", "dt * A.float() / 2"),
        ("falcon_h1", LinearAttention.committing, ".where(moves, 1)", ""),
        ("lfm2", Graphs.run, "for each in overwritten]", "for each in ()]"),
    ],
    ids=["a finished window", "another's tree", "no solve", "slow decay", "idle decay", "twice"],
)
def test_a_planted_bug_is_caught(monkeypatch, kind, function, right, wrong):
    model, options = families.build(kind), {"eos_token_id": ENDS, "min_new_tokens": 5}
    if function is Graphs.run:
        replay.install(monkeypatch)
        options = {"own": {"cuda_graph": True}}
    # The request that ends first is in the middle, since a finished one at either end is skipped.
    inputs = {name: each[[1, 0, 2]] for name, each in prompt(3, 9).items()}
    check(model, inputs, **options)
    plant(monkeypatch, function, right, wrong)
    disable(model)  # Drop the graphs that were captured before the bug was planted.
    with pytest.raises((AssertionError, RuntimeWarning)):
        check(model, inputs, **options)


@pytest.mark.parametrize("kind", families.HYBRIDS)
def test_in_bfloat16(kind):
    model, stats = families.build(kind).bfloat16(), Stats()
    generate(model, **prompt(2, 9), max_new_tokens=8, nodes=8, stats=stats)
    assert stats.method == "tree"


def test_a_layer_that_a_kernel_has_taken_over(monkeypatch):
    """A layer that bypasses the replaced functions would treat a tree as a chain."""
    model = families.build("lfm2")
    package = sys.modules[type(model).__module__]
    stock = package.causal_conv1d_fn

    def fused(self, hidden_states, attention_mask=None, **options):
        with monkeypatch.context() as patch:
            patch.setattr(package, "causal_conv1d_fn", stock)
            return type(self).forward(self, hidden_states, attention_mask=attention_mask, **options)

    model.model.layers[2].conv.forward = fused.__get__(model.model.layers[2].conv)
    vouched = {"row_hooks": True}
    assert "recurrent layers [2]" in check(model, prompt(2, 9), "chain", own=vouched).reason


def test_threads_share_a_hybrid_and_leave_its_functions_as_they_were():
    model, inputs = families.model("qwen3_5_text"), prompt(2, 9)
    before = dict(vars(sys.modules[type(model).__module__]))
    expected = model.generate(**inputs, max_new_tokens=30)

    def decode(turn):
        if turn % 3 == 0:
            return model.generate(**inputs, max_new_tokens=30)
        drafter = Decoys(expected[:, 9:])
        return generate(model, **inputs, max_new_tokens=30, drafter=drafter, nodes=20)

    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(decode, range(6)))
    assert vars(sys.modules[type(model).__module__]) == before


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hybrid_drafts_for_itself_without_a_miss(kind, captured, monkeypatch):
    replay.install(monkeypatch)
    model, stats, inputs = families.model(kind), Stats(), prompt(2, 9)
    options = {"assistant_model": model, "shape": TreeShape([2, 2, 2]), "cuda_graph": captured}
    found = generate(model, **inputs, max_new_tokens=21, **options, stats=stats)
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=21))
    assert stats.passes == 1 + 20 // 4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_a_step_keeps_no_state_for_each_row(kind, monkeypatch):
    """Every allocation of a step counts, even one that is freed at once."""
    sizes = {"linear_key_head_dim": 256, "linear_value_head_dim": 256, "linear_num_key_heads": 1}
    if kind != "qwen3_5_text":
        sizes = {"mamba_expand": 8, "mamba_n_heads": 2, "mamba_d_head": 256, "mamba_d_state": 256}
    model, allocated, take_step = families.build(kind, **sizes), [], Batch.step

    def profiled(loop):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            take_step(loop)
        allocated.append(sum(max(0, each.self_cpu_memory_usage) for each in profiler.events()))

    monkeypatch.setattr(Batch, "step", profiled)
    cache, inputs = hf.DynamicCache(config=model.config), prompt(1, 7)
    drafter, stats = Decoys(model.generate(**inputs, max_new_tokens=9)[:, 7:]), Stats()
    options = {"drafter": drafter, "nodes": 20, "stats": stats, CACHE: cache}
    generate(model, **inputs, max_new_tokens=9, **options)
    states = [getattr(layer, "recurrent_states", {}).get(0) for layer in cache.layers]
    size = sum(each.nbytes for each in states if each is not None)
    assert sum(allocated) / stats.rows < size / 2
