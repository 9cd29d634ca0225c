"""What stays with a model between calls, and how often a step waits."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers as hf

from tests.decode.test_graphs import graphs, replayed  # noqa: F401
from tests.heads.test_decoding import TINY, load_target
from tests.hf import families
from tests.hf.comparing import assert_same_cache, compare, hedging
from tests.hf.tiny import BATCH, PROMPT
from tests.selection import long_but
from treespec import TreeShape
from treespec.decode import _cuda_graph, _devices, _graphs, _keeping
from treespec.decode._batch import Batch
from treespec.hf import disable, generate
from treespec.ops._backends import MissingKernelError
from treespec.targets._attention import TreeAttention
from treespec.targets._records import record_of
from treespec.targets._transformers import CACHE

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings(
    "error:treespec decodes without CUDA", "ignore:Already found"
)
GRAPHED = {"nodes": 5, "cuda_graph": True}
ONE = {"input_ids": PROMPT}


def kept(model):
    return [each for shelf in record_of(model).keeper.idle for each in shelf.workspaces.values()]


@contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("drafter", ["lookup", "eagle3", "dflash", "draft model"])
def test_a_second_call_captures_nothing(graphs, drafter):
    model = load_target().to(graphs.device)
    own = {"lookup": {}, "draft model": {"assistant_model": model}}.get(drafter)
    own = {"make": lambda _: TINY / drafter} if own is None else own
    compare(model, BATCH, dict, 10, **own, **GRAPHED)
    first, other = graphs.captures, BATCH | {"input_ids": BATCH["input_ids"] * 2}
    compare(model, BATCH, dict, 10, **own, **GRAPHED)
    assert graphs.captures == first > 0
    compare(model, other, dict, 10, **own, **GRAPHED)


def test_other_padding_settings_and_states_reach_the_same_graphs(graphs):
    model = families.build("qwen3_5_text").to(graphs.device)
    for length, penalty in (9, 1.2), (14, 1.5), (5, 1.1):
        options = {"repetition_penalty": penalty, "eos_token_id": 94 - length}
        own = {"atol": 5e-3, "drafts": False, "nodes": 0, "cuda_graph": True}
        compare(model, families.prompt(2, length), options.copy, 6, **own)
    assert graphs.captures == 1


def with_adapters(model):
    config = {"target_modules": ["v_proj"], "init_lora_weights": False}
    peft.inject_adapter_in_model(peft.LoraConfig(**config), model, "first")
    peft.inject_adapter_in_model(peft.LoraConfig(**config), model, "second").eval()
    return model.model.layers[0].self_attn.v_proj


CHANGES = {
    "a new weight": lambda layer: setattr(
        layer.base_layer, "weight", torch.nn.Parameter(-layer.weight)
    ),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "in place": lambda layer: layer.weight.data.neg_(),
    "another adapter": lambda layer: layer.set_adapter("first"),
    "no adapter": lambda layer: layer.enable_adapters(False),
    "another scale": lambda layer: layer.scale_layer(3.0),
    "a merged adapter": lambda layer: layer.merge(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_swapped_weight_or_adapter_is_never_replayed(graphs, change):
    model = graphs.model("llama")
    layer, options = with_adapters(model), {"output_logits": True}
    compare(model, ONE, options.copy, 4, hedging, **GRAPHED)
    CHANGES[change](layer)
    compare(model, ONE, options.copy, 4, hedging, **GRAPHED)
    assert (graphs.captures, len(kept(model))) == (1 if change == "in place" else 2, 1)


def test_a_returned_cache_shares_no_memory_and_no_key_stays(graphs):
    model = graphs.model("gemma3_text")
    options = {"max_new_tokens": 6, "return_dict_in_generate": True}
    prompt = PROMPT.to(graphs.device)
    cache = generate(model, prompt, **options, **GRAPHED)[CACHE]
    generate(model, prompt + 1, **options, **GRAPHED)
    assert_same_cache(cache, model.generate(prompt, **options)[CACHE])
    (workspace,) = kept(model)
    assert not any(each.any() for each in workspace._buffers.values())


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"drafter": TINY / "eagle3"}, {"do_sample": True, "no_repeat_ngram_size": 2}],
    ids=["greedy", "a head", "processors"],
)
def test_with_the_collector_off_a_call_leaves_nothing_else_alive(replayed, options, graphed):
    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model = load_target()
    options = options | BATCH | {"max_new_tokens": 5, "nodes": 3, "cuda_graph": graphed}
    generate(model, **options)
    disable(model)
    with no_collector():
        before = tensors()
        generate(model, **options)
        disable(model)
        assert tensors() == before


def test_a_nested_call_does_not_wait(graphs):
    model, prompt = graphs.model("llama"), PROMPT.to(graphs.device)
    expected, inner = model.generate(prompt, max_new_tokens=4), []

    class Nested(hf.generation.BaseStreamer):
        def put(self, value):
            inner.append(generate(model, prompt, max_new_tokens=4, **GRAPHED))

        def end(self):
            pass

    outer = generate(model, prompt, max_new_tokens=4, streamer=Nested(), **GRAPHED)
    assert all(torch.equal(each, expected) for each in [outer, *inner])
    assert graphs.captures == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("calls", long_but([20, 200], 20))
def test_many_calls_from_several_threads(graphs, calls, dtype, monkeypatch):
    """The budget holds few sizes, so graphs are captured and destroyed while others run."""
    model = graphs.model("llama", num_hidden_layers=1, seed=1).to(dtype)  # Its logits do not tie.
    monkeypatch.setattr(_keeping, "_budget", lambda _: 50_000 * dtype.itemsize)
    prompts = [PROMPT.repeat(1 + at % 3, 1).to(graphs.device) for at in range(calls)]
    options = {"max_new_tokens": 4, "do_sample": True, "top_k": 1}
    expected = model.generate(prompts[0], max_new_tokens=4)
    with ThreadPoolExecutor(3) as pool:
        for text in pool.map(lambda each: generate(model, each, **options, **GRAPHED), prompts):
            assert (text == expected).all()
    assert graphs.replays > graphs.captures > 3
    assert len(record_of(model).keeper.idle) <= 3


def test_old_graphs_are_not_collected_during_a_capture(replayed):
    def allocate():
        cycle = [replayed.cuda.CUDAGraph()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(100_000)]

    assert _cuda_graph.GraphPool(torch.device("cpu")).capture(allocate)[1]
    assert gc.isenabled()


def test_without_triton_the_next_call_takes_an_attention_that_a_graph_can_hold(
    replayed, monkeypatch
):
    def during(attention, *arguments):
        if replayed.cuda.captures:
            monkeypatch.setattr(TreeAttention, "during", own)
            raise MissingKernelError
        return own(attention, *arguments)

    model, own = replayed.model("llama"), TreeAttention.during
    monkeypatch.setattr(TreeAttention, "during", during)
    with pytest.warns(RuntimeWarning, match="MissingKernelError"):
        compare(model, ONE, dict, 6, hedging, **GRAPHED)
    monkeypatch.setattr(TreeAttention, "during", None)
    compare(model, ONE, dict, 6, hedging, **GRAPHED)
    assert replayed.replays


def test_missing_kernels_name_their_cause_and_the_extra(monkeypatch):
    monkeypatch.setattr(_cuda_graph, "kernel_problem", lambda _: "ImportError: no cupy")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    reason = _cuda_graph.obstacle(torch.device("cuda"))
    assert "ImportError: no cupy" in reason
    assert "`cuda12`" in reason


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, 1),
        ({"do_sample": True, "seed": 1, "top_p": 0.9}, 1),
        ({"do_sample": True, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}, 1),
        ({"drafter": TINY / "eagle3"}, 2),
        ({"drafter": TINY / "dflash", "do_sample": True}, 2),
    ],
)
def test_a_step_waits_once_or_twice_with_a_head(replayed, monkeypatch, options, waits):
    """The host's side of a step is NumPy, so any read of a tensor would be a wait on a GPU."""
    counts, step, download = [], Batch.step, _devices.download

    def counted(batch):
        reads = []

        def noting(name):
            read = getattr(torch.Tensor, name)
            return lambda *inputs, **more: (reads.append(name), read(*inputs, **more))[1]

        def once(*tensors):
            before, arrays = len(reads), download(*tensors)
            reads[before:] = ["download"]
            return arrays

        with monkeypatch.context() as patch:
            for name in [
                "tolist",
                "item",
                "numpy",
                "cpu",
                "nonzero",
                "__bool__",
                "__int__",
                "__float__",
                "__index__",
            ]:
                patch.setattr(torch.Tensor, name, noting(name))
            patch.setattr(_devices, "download", once)
            step(batch)
        counts.append(reads)

    model, options = load_target(), options | ONE | GRAPHED | {"max_new_tokens": 8}
    generate(model, **options | {"max_new_tokens": 40})  # A new head's trial has one more wait.
    generate(model, **options)
    monkeypatch.setattr(Batch, "step", counted)
    generate(model, **options)
    assert counts == [["download"] * waits] * max(1, len(counts))


@pytest.mark.parametrize("failing", [1, 2], ids=["the draft", "the step"])
@pytest.mark.parametrize("drafter", ["eagle3", "dflash", "model"])
def test_a_drafter_drafts_as_well_after_a_failed_capture(replayed, monkeypatch, drafter, failing):
    model, shape = load_target(), TreeShape([2, 2, 1])
    own = {"assistant_model": model} if drafter == "model" else {"make": lambda _: TINY / drafter}
    expected, _ = compare(model, BATCH, dict, 30, **own, shape=shape, cuda_graph=False)
    monkeypatch.setattr(_graphs, "_agree", lambda *_: replayed.captures != failing)
    with pytest.warns(RuntimeWarning, match="a replay differed"):
        found, _ = compare(model, BATCH, dict, 30, **own, shape=shape, cuda_graph=True)
    assert found.passes == expected.passes < 25
