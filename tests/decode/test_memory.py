"""A model's graphs and the card's memory: what is kept, and how it gives way."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import StoppingCriteria

from tests.decode.test_graphs import graphs, replayed  # noqa: F401
from tests.decode.test_workspaces import GRAPHED, ONE, kept, no_collector
from tests.engine.test_engine import drain
from tests.hf.comparing import compare, hedging
from tests.hf.planting import plant
from tests.hf.tiny import PROMPT
from treespec.decode import _cuda_graph, _keeping
from treespec.decode._cuda_graph import GraphPool
from treespec.decode._graphs import Graphs
from treespec.hf import Engine, disable, generate
from treespec.targets._plain import PlainSteps
from treespec.targets._records import record_of

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error:treespec decodes without CUDA")
# In float32 this is Qwen3-0.6B's 112 KiB a token.
QWEN3_CACHE = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
STREAM_BYTES = 8000  # what a stream keeps for good, under the stand-in
SHORT = {"max_new_tokens": 4, **GRAPHED}


class StopAt(StoppingCriteria):
    """Keeps a call short, without telling the loop how little room its text needs."""

    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **_):
        return input_ids.new_full((len(input_ids),), input_ids.shape[1]) >= self.length


class Owner:
    pass


def reserved(graphs):
    return (torch.cuda if graphs.device == "cuda" else graphs.cuda).memory_reserved()


@pytest.mark.parametrize(
    ("calls", "layers"), [(30, 1), pytest.param(200, 28, marks=pytest.mark.long)]
)
def test_calls_of_mixed_sizes_capture_each_size_once_in_flat_memory(
    graphs, monkeypatch, calls, layers
):
    model = graphs.model("qwen3", initializer_range=0.02, num_hidden_layers=layers, **QWEN3_CACHE)
    captured, run, rng, history = Counter(), Graphs.run, np.random.default_rng(0), []

    def noting(self, key, *arguments):
        before, result = graphs.captures, run(self, key, *arguments)
        captured[batch, key] += graphs.captures - before
        return result

    monkeypatch.setattr(Graphs, "run", noting)
    monkeypatch.setattr(_keeping, "KEPT_SHARE", _keeping.KEPT_SHARE * layers / 28)
    for at in range(calls):
        # The first calls are the largest, so that torch's cache has what any prefill needs.
        batch, nodes = 1 + at % 3, [0, 5][at // 3 % 2]
        length, limit = (64, 512) if at < 6 else (rng.integers(2, 64), rng.integers(4, 513))
        generate(
            model,
            torch.from_numpy(rng.integers(1, 24, (batch, length))).to(graphs.device),
            max_new_tokens=int(limit),
            stopping_criteria=[StopAt(length + 4)],
            nodes=nodes,
            cuda_graph=True,
        )
        history.append(reserved(graphs))
    assert set(captured.values()) == {1}
    assert len(record_of(model).keeper.idle) == 1
    assert max(history) <= 1.01 * history[calls // 4]


@pytest.mark.parametrize("cause", ["a weight moves", "no budget", "disable"])
def test_calls_that_must_capture_again_leave_memory_flat(graphs, monkeypatch, cause):
    model, history = graphs.model("llama"), []
    if cause == "no budget":
        monkeypatch.setattr(_keeping, "KEPT_SHARE", 0)
    weights = [model.lm_head.weight.data.clone() for _ in range(2)]
    for at in range(8):
        if cause == "a weight moves":
            model.lm_head.weight.data = weights[at % 2]
        elif cause == "disable":
            disable(model)
        generate(model, PROMPT.to(graphs.device), **SHORT)
        history.append(reserved(graphs))
    assert graphs.captures == 8
    assert max(history[2:]) <= max(history[:2])


def test_the_oldest_workspace_makes_way_and_disable_frees_them_all(replayed, monkeypatch):
    model, cuda = replayed.model("llama"), replayed.cuda
    with no_collector():
        for batch in 1, 2:
            generate(model, PROMPT.repeat(batch, 1), **SHORT)
        first, second = map(weakref.ref, kept(model))
        budget = record_of(model).keeper.nbytes + first().nbytes // 2
        monkeypatch.setattr(_keeping, "_budget", lambda _: budget)
        generate(model, PROMPT.repeat(3, 1), **SHORT)
        assert first() is None
        assert 0 < record_of(model).keeper.nbytes <= budget
        disable(model)
        cuda.empty_cache()
        assert second() is None
        assert cuda.memory_reserved() < STREAM_BYTES


def test_they_go_with_the_model(replayed):
    generate(replayed.model("llama"), PROMPT, **SHORT)
    gc.collect()
    replayed.cuda.empty_cache()
    assert replayed.cuda.memory_reserved() < STREAM_BYTES


def test_a_trainer_gets_all_its_memory_at_every_step(replayed):
    model, cuda = replayed.model("llama").train(), replayed.cuda
    for _ in range(3):
        generate(model, PROMPT, **SHORT)
        cuda.allocate(Owner(), cuda.total - STREAM_BYTES)


def test_a_trainer_with_room_to_spare_keeps_its_graphs(replayed):
    model, cuda = replayed.model("llama").train(), replayed.cuda
    for _ in range(4):
        generate(model, PROMPT, **SHORT)
        cuda.allocate(Owner(), cuda.total // 2)
    assert replayed.captures == 2


def test_running_out_of_memory_anywhere_frees_what_is_kept(graphs):
    model = graphs.model("llama")
    generate(model, PROMPT.to(graphs.device), **SHORT)
    assert kept(model)
    if graphs.device == "cuda":
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**45, device="cuda")
    else:
        with pytest.raises(torch.OutOfMemoryError):
            graphs.cuda.allocate(Owner(), graphs.cuda.total - STREAM_BYTES)
        graphs.cuda.allocate(Owner(), graphs.cuda.total - STREAM_BYTES)
    assert not record_of(model).keeper.nbytes
    compare(model, ONE, dict, 6, hedging, **GRAPHED)


@pytest.mark.parametrize("short_in", ["the prefill", "a buffer", "a capture"])
def test_a_call_takes_the_memory_that_another_model_keeps(replayed, monkeypatch, short_in):
    first, second, cuda = replayed.model("llama"), replayed.model("qwen3"), replayed.cuda
    generate(first, PROMPT.repeat(40, 1), **SHORT)
    owner, name = {
        "the prefill": (PlainSteps, "_store_outputs"),  # after it has filled the cache
        "a buffer": (_keeping.Keeper, "_borrow"),
        "a capture": (GraphPool, "capture"),
    }[short_in]
    function, is_filled = getattr(owner, name), []

    def on_a_full_card(*arguments):
        if not is_filled:
            is_filled.append(True)
            cuda.total = cuda.memory_reserved() + STREAM_BYTES * (short_in == "a capture")
        if short_in == "the prefill":
            cuda.allocate(Owner(), 1)
        return function(*arguments)

    monkeypatch.setattr(owner, name, on_a_full_card)
    compare(second, ONE, {"output_logits": True}.copy, 6, **GRAPHED)
    assert not kept(first)


def test_no_two_live_pools_share_a_stream(replayed):
    pools = [GraphPool(torch.device("cpu")) for _ in range(40)]
    for pool in pools:
        pool.capture(lambda: None)
    assert len({id(pool._stream._stream) for pool in pools}) == 40
    streams = len(replayed.cuda.streams)
    del pools[0]
    GraphPool(torch.device("cpu")).capture(lambda: None)
    assert len(replayed.cuda.streams) == streams


def decode_while_workspaces_are_freed(graphs):
    """An engine's graphs live on while others are destroyed, and while another model compiles."""
    sizes = {"hidden_size": 4096, "intermediate_size": 64, "initializer_range": 0.02}
    generate(graphs.model("llama", seed=1), PROMPT.to(graphs.device), **SHORT)
    gc.collect()  # The engine gets that model's stream.
    model = graphs.model("llama", **sizes if graphs.device == "cuda" else {})
    prompt = PROMPT.to(graphs.device)
    generate(model, prompt.repeat(2, 1), **SHORT)
    engine = Engine(model, max_batch=1, **GRAPHED)
    request = engine.add(prompt, max_new_tokens=30)
    engine.step()
    disable(model)
    engine.step()
    if graphs.device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    else:
        graphs.cuda.compile_a_model()
    drain(engine)
    assert request.error is None
    assert request.tokens == model.generate(prompt, max_new_tokens=30)[0, 9:].tolist()


def test_a_live_graph_never_loses_its_cublas_workspace(graphs):
    decode_while_workspaces_are_freed(graphs)


@pytest.mark.parametrize("is_planted", [False, True])
def test_nor_on_a_torch_that_keeps_a_dead_graphs_workspace(replayed, monkeypatch, is_planted):
    replayed.cuda.destroying_frees_workspace = False
    if not is_planted:
        decode_while_workspaces_are_freed(replayed)
        return
    function = _cuda_graph._CaptureStream._multiply
    plant(monkeypatch, function, "torch.addmm(", "lambda: torch.addmm(")
    with pytest.raises((AssertionError, RuntimeWarning), match="workspace has been freed"):
        decode_while_workspaces_are_freed(replayed)
