"""Memory, limits and threads."""

import gc
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import treespec as ts
from tests.hardening.calls import valid_calls
from treespec.cli._workloads import CoreStep, arrays_in, every_call, same

PAST_THE_LIMITS = """
import resource, numpy as np, treespec as ts
from itertools import repeat
from treespec.cli._readers import read_costs, read_rates, read_tree
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
huge, tree, most = np.broadcast_to(0, 10**11), ts.Tree([0], [0]), 2**24
for call in [
    lambda: ts.Tree(huge, huge),
    lambda: ts.Tree(range(10**11), range(10**11)),
    lambda: ts.Tree.empty(65_537),
    lambda: ts.Accepted(huge, huge, 1),
    lambda: ts.pack_beams(huge.reshape(10**5, -1), 0),
    lambda: ts.prefix_tree(huge.reshape(1, -1)),
    lambda: ts.best_first([[1]], [[0.0]], 0, nodes=10**9),
    lambda: ts.prune(tree, [0.0], nodes=65_536),
    lambda: ts.formats.from_arctic(huge, huge, 0),
    lambda: ts.TreeShape(repeat(1), max_nodes=65_535),
    lambda: ts.TreeShape.parse("1," * most),
    lambda: ts.Topology.from_choices(repeat([0])),
    lambda: ts.Topology.from_choices(huge),
    lambda: ts.Topology.from_choices(" " * most + "[]"),
    lambda: ts.Topology.from_choices("[" + "[0]," * (most // 5)),
    lambda: ts.best_topology(repeat(0.0), nodes=1),
    lambda: ts.best_topology(huge, nodes=1),
    lambda: ts.best_topology([0.5], nodes=65_536),
    lambda: ts.plan([0.5], {1: 1, 10**9: 1}),
    lambda: ts.accept_sampled(tree, np.broadcast_to(0.0, (1, 2**22 + 1)), seed=0, position=0),
    lambda: read_tree("1," * (most // 2)),
    lambda: read_rates("0.0," * (most // 4)),
    lambda: read_rates("0.0\\n" * (most // 4)),
    lambda: read_costs("1:1," * (most // 4)),
]:
    try:
        call()
    except ValueError as error:
        assert len(str(error)) < 200, error
    else:
        raise SystemExit(f"line {call.__code__.co_firstlineno} was not refused")
"""


@pytest.mark.large
def test_input_past_a_limit_is_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", PAST_THE_LIMITS], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.large
@pytest.mark.long
def test_a_million_steps_leave_memory_flat(host):
    step = CoreStep(host.array, batch=1, vocabulary=8, layers=1)
    for _ in range(1000):
        step.run()
    blocks, resident = sys.getallocatedblocks(), resident_bytes()
    for _ in range(1_000_000):
        step.run()
    assert sys.getallocatedblocks() - blocks < 100
    assert resident_bytes() - resident < 2**20


@pytest.mark.large
@pytest.mark.parametrize(
    "name", [name for name, (_, given) in valid_calls().items() if "out" in given]
)
@pytest.mark.long
def test_no_call_leaks(name):
    function, arguments = valid_calls()[name]
    out = function(**arguments)
    tracemalloc.start()
    for each in (None, out) * 2000:
        function(**arguments | {"out": each})
    gc.collect()  # which also empties the interpreter's free lists
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20_000


def sized_calls(size):
    """Calls on a chain of `size` rows, whose results grow with `size`."""
    chain, scores = np.maximum(np.arange(size) - 1, 0), np.zeros((size, 2))
    tree, beams = ts.Tree(chain * 0, chain), np.arange(size - 1).reshape(-1, 1)
    return {
        "Tree": lambda: ts.Tree(chain, chain),
        "prefix_tree": lambda: ts.prefix_tree(beams),
        "pack_beams": lambda: ts.pack_beams(beams, 0),
        "best_first": lambda: ts.best_first(beams, scores[1:, :1], 0, nodes=size - 1),
        "prune": lambda: ts.prune(tree, scores[:, 0], nodes=size // 2),
        "accept_greedy": lambda: ts.accept_greedy(tree, scores),
        "accept_rejection": lambda: ts.accept_rejection(
            tree, scores, scores + 0.5, seed=0, position=0, replacement=True
        ),
        "to_sglang_accept": lambda: ts.formats.to_sglang_accept(ts.accept(tree, chain * 0)),
        "best_topology": lambda: ts.best_topology([0.999], nodes=size - 1),
        "str": lambda: str(tree),
    }


@pytest.mark.parametrize("name", sized_calls(2))
def test_memory_grows_with_the_output_up_to_the_limit(name):
    peaks = []
    for size in (6553, 65_536):
        call = sized_calls(size)[name]
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 12 * peaks[0]


def test_eight_threads_give_one_threads_results():
    def work(seed):
        step = CoreStep(np.array, batch=8, vocabulary=9000, layers=2)
        for turn in range(5):
            step.refill(10 * seed + turn)
            step.run()
        calls = every_call(np.array, 20_000).values()
        return tuple(arrays_in((*step.results(), *(call() for call in calls))))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert all(same(work(seed), found, np.asarray) for seed, found in enumerate(together))


def large_calls():
    beams, logits = np.zeros((512, 16, 8), int), np.zeros((512, 129, 8), np.float32)
    packed = ts.pack_beams(beams, 0)
    tree, rows = packed.tree, np.tile([0, *range(2, 129), -1], (512, 1))
    accepted, scores = ts.Accepted(rows, rows, 128), np.zeros(beams.shape)
    return {
        "pack_beams": lambda out: ts.pack_beams(beams, 0, out=out),
        "attention_mask": lambda out: ts.attention_mask(tree, out=out),
        "bit_mask": lambda out: ts.bit_mask(tree, out=out),
        "unpack": lambda out: ts.unpack(logits, packed.beam_rows, out=out),
        "accept_greedy": lambda out: ts.accept_greedy(tree, logits, out=out),
        "accept_sampled": lambda out: ts.accept_sampled(tree, logits, seed=0, position=0, out=out),
        "best_first": lambda out: ts.best_first(beams, scores, 0, nodes=60, out=out),
        "prune": lambda out: ts.prune(tree, logits[..., 0], nodes=60, out=out),
        "compact_kv": lambda out: ts.compact_kv(logits, accepted, 0),
        "to_sglang": lambda out: ts.formats.to_sglang(tree, 0, out=out),
    }


def lets_another_thread_run(call):
    """Whether `call` releases the GIL. Timed thread switches are off, so nothing else does."""
    out, gate, ran = call(None), threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.release()
        for _ in range(3000):
            call(out)
            if ran:
                return True
        return False
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("name", large_calls())
def test_large_calls_release_the_gil(name):
    assert lets_another_thread_run(large_calls()[name])


def test_small_calls_keep_the_gil():
    tree = ts.Tree.empty(8)
    assert not lets_another_thread_run(lambda out: ts.attention_mask(tree, out=out))
