"""Tests that need a real GPU: streams, CUDA graphs, and that no call waits for the device."""

from importlib import import_module

import numpy as np
import pytest

import treespec as ts
from tests.libraries import TorchCuda
from treespec.cli import main
from treespec.cli._workloads import CoreStep, every_call, same

pytestmark = pytest.mark.gpu
BUSY = 500_000_000  # cycles, or about a third of a second


@pytest.fixture
def torch():
    return import_module("torch")


def steps(batch):
    """Returns the same step on the host and on torch's GPU, each already compiled and run once."""
    pair = [CoreStep(put, batch, 50_000, layers=8) for put in (np.array, TorchCuda().array)]
    for step in pair:
        step.run()
    return pair


@pytest.mark.parametrize("batch", [1, 32])
def test_a_step_queues_behind_a_busy_side_stream_without_waiting(torch, batch):
    host, step = steps(batch)
    fresh = [TorchCuda().array(values) for values in step.inputs(seed=1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY)
        for buffer, values in zip((step.beams, step.past, step.logits), fresh, strict=True):
            buffer.copy_(values)
        step.run()
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    host.refill(seed=1)
    host.run()
    assert same(host.results(), step.results(), TorchCuda().download)


@pytest.mark.parametrize("batch", [1, 32])
def test_a_torch_graph_replays_on_new_values(torch, batch):
    host, step = steps(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.run()
    for seed in (1, 2, 3):
        host.refill(seed)
        step.refill(seed)
        host.run()
        graph.replay()
        assert same(host.results(), step.results(), TorchCuda().download)


def test_no_call_synchronises_through_torch(torch):
    calls = every_call(TorchCuda().array, 5000)
    # These two workloads upload a KV cache in each call, which synchronises.
    del calls["compact_kv"], calls["compact_paged_kv"]
    del calls["Speculator"]  # It drafts on the host.
    calls["a step"] = steps(2)[1].run
    calls["Topology.fill"]()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls.values():
            call()
        with pytest.raises(RuntimeError, match="synchroniz"):
            calls["accept"]().tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cupy_and_torch_mix_on_one_device(torch):
    tree = ts.Tree(*map(import_module("cupy").asarray, ([5, 10], [0, 0])))
    assert ts.accept(tree, torch.tensor([10, 7], device="cuda")).tolist() == [10, 7]


def test_bfloat16_logits(torch):
    logits = torch.randn(5, 150_001, dtype=torch.bfloat16)
    tree, on_device = ts.Tree(logits.argmax(-1).roll(1), [0, 0, 1, 2, 3]), logits.cuda()
    assert ts.accept_greedy(tree.to(on_device), on_device).tolist() == logits.argmax(-1).tolist()


def test_the_doctor_finds_nothing_wrong(capsys):
    assert main(["doctor"]) == 0
    assert "Every result equals the host's" in capsys.readouterr().out
