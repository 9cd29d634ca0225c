"""A ratio means something only if both sides do the same job. No time is read here."""

import itertools

import pytest
import torch

from bench import gpu_calls, gpu_model
from bench.suite import accepting, building, engines, gpu
from tests.hf import tiny
from treespec.hf import Stats, generate

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "kind",
    [
        building.PrefixTree,
        building.BestFirst,
        building.Prune,
        accepting.AcceptPath,
        *engines._AgainstTorch.__subclasses__(),
    ],
)
def test_a_baseline_gives_our_result(kind):
    for case in itertools.product(*kind.params):
        kind().setup(*case)  # which asserts it


def test_the_step_in_torch_operations_gives_our_result():
    gpu.step_sides(batch=3, device="cpu", vocabulary=500, layers=2)  # which asserts it


def test_the_calls_that_are_timed_on_a_gpu_run():
    calls = gpu_calls.calls("cpu", vocabulary=5000)
    assert {*gpu_calls.STEP, *gpu_calls.GOALS} <= set(calls)
    for call in calls.values():
        call()


def test_the_gpu_model_benchmark_verifies_32_rows_for_each_token():
    model, stats = gpu_model.random_model(tiny.SIZES | {"vocab_size": 99}, "cpu", None), Stats()
    generate(
        model, tiny.PROMPT, max_new_tokens=40, drafter=gpu_model.Wrong(), nodes=31, stats=stats
    )
    assert stats.passes == 40
    assert stats.rows > 34 * 32
    for step, first, second, set_up in gpu_model.time_calls(model, 20, new_tokens=8).values():
        assert 0 < step < min(first, second)
        assert set_up < second
