"""Steps as graphs: replayed on the CPU under CUDA's rules, and on a GPU where there is one."""

import warnings

import pytest
import torch

from tests.hf import replay, tiny
from tests.hf.comparing import INPUTS, OPTIONS, BatchOracle, compare, hedging
from tests.hf.planting import plant
from tests.hf.tiny import BATCH, PROMPT
from treespec import TreeShape
from treespec.decode import _cuda_graph
from treespec.decode._graphs import NoWaiting
from treespec.decode._runner import Runner
from treespec.decode._workspace import Workspace
from treespec.hf import generate
from treespec.targets import _kv
from treespec.targets._attention import OwnAttention
from treespec.targets._records import record_of
from treespec.targets._tree import TreeTarget
from treespec.targets.exactness import _method

pytestmark = pytest.mark.filterwarnings("error:treespec decodes without CUDA graphs")


class Graphs:
    """Builds models for one kind of graph, and counts captures and replays."""

    def __init__(self, device, monkeypatch):
        self.device, self.captures, self.replays = device, 0, 0
        if device == "cpu":
            self.cuda = replay.install(monkeypatch)
        capture = _cuda_graph.GraphPool.capture

        def counting(backend, function):
            self.captures += 1
            run, result = capture(backend, function)

            def run_and_count():
                self.replays += 1
                run()

            return run_and_count, result

        monkeypatch.setattr(_cuda_graph.GraphPool, "capture", counting)

    def model(self, family, attention=None, **settings):
        return tiny.build(family, attention, **settings).to(self.device)


def grow_often(monkeypatch):
    monkeypatch.setattr(_kv, "SPARE_CAPTURED", 24)
    monkeypatch.setattr(_kv, "BUCKET", 1)
    monkeypatch.setattr(_kv, "ROOMY_SHARE", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    return Graphs(request.param, monkeypatch)


@pytest.fixture
def replayed(monkeypatch):
    return Graphs("cpu", monkeypatch)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "phi3", "olmo2", "gpt_neox"])
def test_a_step_is_captured_once_and_replayed_for_a_whole_text(graphs, family, inputs):
    model = graphs.model(family)
    stats, _ = compare(model, INPUTS[inputs], dict, 40, hedging, nodes=8, cuda_graph=True)
    assert graphs.captures <= len(INPUTS[inputs]["input_ids"])
    assert graphs.replays >= stats.passes - 1 > 3


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_with_the_models_own_attention(graphs, family, monkeypatch):
    monkeypatch.setattr(_method, "tree_attention_for", lambda _: OwnAttention)
    compare(graphs.model(family), BATCH, dict, 40, hedging, nodes=8, cuda_graph=True)
    assert graphs.replays > 10


@pytest.mark.parametrize("options", OPTIONS)
def test_every_option(graphs, options):
    model = graphs.model("gemma3_text")
    stats, _ = compare(model, BATCH, OPTIONS[options], 40, hedging, nodes=8, cuda_graph=True)
    assert graphs.replays or stats.passes < 6


def test_widths_that_the_loop_picks(graphs):
    stats, _ = compare(graphs.model("llama"), BATCH, dict, 120, cuda_graph=True)
    assert graphs.replays > stats.passes - 16
    assert stats.drafted


def test_graphs_are_captured_again_when_the_cache_grows(graphs, monkeypatch):
    grow_often(monkeypatch)
    compare(graphs.model("gemma3_text"), BATCH, dict, 90, hedging, nodes=8, cuda_graph=True)
    assert 3 < graphs.captures < graphs.replays / 3


@pytest.mark.parametrize("nodes", [6, None])
def test_a_batch_drafter_inside_the_graph(graphs, nodes):
    model = graphs.model("qwen3")
    stats, oracle = compare(
        model, BATCH, dict, 41, lambda t: BatchOracle(model, t), nodes=nodes, cuda_graph=True
    )
    assert oracle.error.max() < 1e-3
    assert (stats.passes, graphs.captures, graphs.replays) == (11, 2, 19) or nodes is None


@pytest.mark.parametrize("shape", [TreeShape([2, 2, 1]), None])
def test_a_draft_model_inside_the_graph(graphs, shape):
    model = graphs.model("gemma3_text")
    stats, _ = compare(model, BATCH, dict, 41, assistant_model=model, shape=shape, cuda_graph=True)
    assert (stats.passes, graphs.captures, graphs.replays) == (11, 2, 20) or shape is None


def test_sampling_by_a_seed_inside_the_graph(graphs):
    model, inputs = graphs.model("llama"), {k: v.to(graphs.device) for k, v in BATCH.items()}
    options = {"do_sample": True, "top_k": 3, "top_p": 0.95, "seed": 7, "max_new_tokens": 40}
    expected = generate(model, **inputs, **options, nodes=0, cuda_graph=False)
    drafter = hedging(expected[:, 7:])
    found = generate(model, **inputs, **options, drafter=drafter, nodes=8, cuda_graph=True)
    assert torch.equal(found, expected)
    assert graphs.replays > 10


class Reading(BatchOracle):
    def propose(self, state, *, out):
        self.read(state.past)
        return super().propose(state, out=out)


@pytest.mark.parametrize(
    "read", [lambda t: int(t[0]), torch.Tensor.nonzero, lambda t: t[t > 0], lambda t: t.tolist()]
)
def test_a_failed_capture_warns_once_and_decodes_eagerly(graphs, read):
    model = graphs.model("llama")

    def make(texts):
        drafter = Reading(model, texts)
        drafter.read = read
        return drafter

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert compare(model, BATCH, dict, 41, make, nodes=6, cuda_graph=True)[0].passes == 11
    ours = [str(each.message) for each in caught if "treespec" in str(each.message)]
    assert ["the capture failed" in each for each in ours] == [True]
    assert (graphs.captures, graphs.replays) == (1, 0)


def test_a_replay_that_differs_warns_and_decodes_eagerly(replayed, monkeypatch):
    # Simulate an empty graph, as if the kernels had gone to another stream during the capture.
    monkeypatch.setattr(replay.Graph, "replay", lambda graph: None)
    with pytest.warns(RuntimeWarning, match="a replay differed"):
        compare(replayed.model("llama"), BATCH, dict, 40, hedging, nodes=8, cuda_graph=True)
    assert replayed.replays == 1


def test_graphs_on_a_cpu_warn():
    with pytest.warns(RuntimeWarning, match="not on a GPU"):
        generate(tiny.build("llama"), PROMPT, max_new_tokens=5, cuda_graph=True)


@pytest.mark.parametrize(
    ("function", "right", "wrong", "symptom"),
    [
        (Runner.run, 'self.workspace.upload(("tree", tree.width),', "torch.from_numpy(", ""),
        (Workspace.buffer, "self.graphs.clear()", "pass", ""),
        (
            TreeTarget._slots_of,
            "return state.past[:, None]",
            "return int(state.past[0]) * 0 + state.past[:, None]",
            "wait",
        ),
        (Runner._verify, "Tree(fields[0],", "Tree(torch.tensor(fields[0].tolist()),", "wait"),
    ],
    ids=["a rebound buffer", "a moved cache", "a number read", "a list read"],
)
def test_a_planted_fault_is_caught(replayed, monkeypatch, function, right, wrong, symptom):
    grow_often(monkeypatch)

    def count_passes():
        model = replayed.model("llama")
        return compare(model, BATCH, dict, 60, hedging, nodes=8, cuda_graph=True)[0].passes

    passes = count_passes()
    plant(monkeypatch, function, right, wrong)
    with pytest.raises((AssertionError, RuntimeWarning, IndexError), match=symptom or None):
        assert count_passes() == passes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [lambda t: bool(t.max() > 2), lambda t: t.to("meta"), lambda t: t[0].item(), torch.where],
    ids=["if", "to", "item", "where"],
)
def test_the_guard_stops_a_read_in_any_mode(mode, read):
    with mode(), NoWaiting():
        positions = torch.arange(4)
        assert positions.reshape(2, 2).to(torch.float32).softmax(-1).shape == (2, 2)
        with pytest.raises(RuntimeError, match="waits for the device"):
            read(positions)


def test_graphs_from_inference_mode_serve_calls_outside_it(graphs):
    model = graphs.model("llama")
    with torch.inference_mode():
        compare(model, BATCH, dict, 12, hedging, nodes=8, cuda_graph=True)
    for nodes in 8, 3:
        compare(model, BATCH, dict, 12, hedging, nodes=nodes, cuda_graph=True)


@pytest.mark.gpu
def test_a_capture_that_cuda_refuses_leaves_torch_usable():
    model = tiny.build("llama").cuda()

    def make(texts):
        drafter = Reading(model, texts)
        drafter.read = lambda _: torch.cuda.current_stream().synchronize()  # The guard misses it.
        return drafter

    with pytest.warns(RuntimeWarning, match="the capture failed"):
        compare(model, BATCH, dict, 20, make, nodes=6, cuda_graph=True)
    compare(model, INPUTS["single"], {"do_sample": True}.copy, 20, hedging, nodes=6)
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_after_a_failed_capture_eager_times_go_to_the_eager_curve(replayed, monkeypatch):
    monkeypatch.setattr(replay.Graph, "replay", lambda graph: None)
    model = replayed.model("llama")
    with pytest.warns(RuntimeWarning, match="a replay differed"):
        compare(model, BATCH, dict, 40, cuda_graph=True)
    curves = record_of(model).curves
    assert curves[True, "tree"].passes == 0 < curves[False, "tree"].passes
