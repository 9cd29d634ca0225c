"""Checks the launches, allocations and copies that each call makes, from the emulator's log."""

import ctypes
import mmap
import re

import numpy as np
import pytest

import treespec as ts
from tests.emulator import cupy
from tests.plain import PARENTS, TOKENS
from treespec.cli._workloads import CoreStep, every_call
from treespec.cuda._launcher import SOURCES

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("batch", "layers"), [(1, 1), (2, 80), (1, 300), (40, 4)])
def test_a_step_is_at_most_six_launches_and_nothing_else(device_log, batch, layers):
    step = CoreStep(cupy.asarray, batch, 2100, layers)
    device_log.clear()
    step.run()
    assert {event.kind for event in device_log} == {"launch"}
    assert len(device_log) <= 6


def test_no_call_reads_the_device_and_together_they_launch_every_kernel(device_log):
    calls = every_call(cupy.asarray, 2100)
    calls["Topology.fill"]()  # Its first use uploads the topology.
    speculate = calls.pop("Speculator")
    device_log.clear()
    for call in calls.values():
        call()
    assert "download" not in {event.kind for event in device_log}
    speculate()  # It drafts on the host, and so must read what was accepted.
    source = "".join(path.read_text() for path in SOURCES.glob("*.cu"))
    launched = {event.kernel for event in device_log if event.kind == "launch"}
    assert launched == set(re.findall(r"TS_KERNEL\((\w+)", source))


def test_an_earlier_result_as_out_allocates_nothing(device_log):
    tree = ts.Tree(cupy.asarray(TOKENS), cupy.asarray(PARENTS))
    logits, scores = cupy.asarray(np.zeros((5, 4096))), cupy.asarray(np.zeros(5))
    draft, table = (
        cupy.asarray(np.full((5, 4096), 2.0**-12)),
        cupy.asarray(np.zeros((2, 4096), int)),
    )
    for call in (
        lambda out: ts.accept_sampled(tree, logits, seed=0, position=0, out=out),
        lambda out: ts.accept_rejection(
            tree, logits, draft, seed=0, position=0, replacement=True, out=out
        ),
        lambda out: ts.prune(tree, scores, nodes=2, out=out),
        lambda out: ts.best_first(table, logits[:2], 0, nodes=2, out=out),
        lambda out: ts.formats.to_sglang(tree, 3, out=out),
    ):
        out = call(None)
        device_log.clear()
        call(out)
        assert {event.kind for event in device_log} == {"launch"}


def test_one_request_spreads_over_the_device(device_log):
    logits = np.zeros((1, 150_000), np.float16)
    logits[0, 149_000] = 1
    accepted = ts.accept_greedy(ts.Tree.empty(1, like=cupy.asarray([0])), cupy.asarray(logits))
    assert accepted.tolist() == [149_000]
    assert max(event.blocks for event in device_log) >= 132


def test_a_call_runs_on_its_arrays_device_and_the_current_stream(device_log):
    with cupy.cuda.Device(1):
        beams = cupy.asarray([[1, 2], [1, 3]])
    device_log.clear()
    with cupy.cuda.Stream() as stream:
        owners = ts.prefix_tree(beams)
    ts.prefix_tree(beams, out=owners)
    launches = [(event.device, event.stream) for event in device_log if event.kind == "launch"]
    assert (launches, owners.device.id) == ([(1, stream.ptr), (1, 0)], 1)
    with pytest.raises(ValueError, match="cuda:1 like the other arguments, got cuda:0"):
        ts.pack_beams(beams, cupy.asarray([5]))


def test_a_topology_uploads_once(device_log):
    topology, table = ts.TreeShape([2]).topology(), cupy.asarray([[1, 2]])
    out = topology.fill(table, 0)
    device_log.clear()
    topology.fill(table, 0, out=out)
    assert [event.kind for event in device_log] == ["launch"]


@pytest.mark.parametrize("put", [np.asarray, lambda array: cupy.ndarray(array, cupy.Device())])
def test_rows_already_in_place_are_not_written(device_log, put):
    """Each slot is a memory page. The first two are read-only, so a write to them would crash."""
    slots = np.frombuffer(mmap.mmap(-1, 4 * mmap.PAGESIZE), np.uint8).reshape(4, -1)
    slots[:] = np.arange(4)[:, None]
    start = ctypes.c_void_p(slots.ctypes.data)
    assert ctypes.CDLL(None).mprotect(start, 2 * mmap.PAGESIZE, mmap.PROT_READ) == 0
    rows = put(np.array([0, 1, 3, -1]))
    ts.compact_kv(put(slots), ts.Accepted(rows, rows, 3), 0)
    assert slots[:, -1].tolist() == [0, 1, 3, 3]
