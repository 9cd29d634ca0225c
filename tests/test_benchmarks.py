"""A ratio means something only if both sides do the same job. No time is read here."""

import itertools
import re
import sys

import numpy as np
import pytest
import torch

from bench import costs, gpu_model, gpu_report, random_models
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


def test_the_gpu_benchmarks_verify_the_rows_that_they_say():
    sizes = tiny.SIZES | {"model_type": "qwen3", "vocab_size": 999}
    model, stats = random_models.random_model(sizes, "cpu", None), Stats()
    wrong = random_models.Wrong()
    generate(model, tiny.PROMPT, max_new_tokens=40, drafter=wrong, nodes=31, stats=stats)
    assert stats.passes == 40
    assert stats.rows > 34 * 32
    assert np.isfinite([*gpu_model.time_calls(model, 20, new_tokens=8).values()]).all()
    assert np.isfinite(costs.pass_seconds(model, 256))


def test_the_gpu_report_goes_on_after_a_failure_and_ends_with_one_table(
    monkeypatch, tmp_path, capsys
):
    (tmp_path / "test_two.py").write_text("def test_a(): assert 1\ndef test_b(): assert 0\n")
    stages = [
        {"tests": [*gpu_report.module("pytest"), "-q"]},
        {"slow": ["sleep", "99"], "absent": ["no-such-program"]},
        {"timed": [sys.executable, "-c", "print('noise\\n| a call | 3 µs |')"]},
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_report, "STAGES", stages)
    assert gpu_report.main(["tests", "absent", "timed"]) == 1
    assert re.sub(r"\d+ s ", "", capsys.readouterr().out).splitlines()[1:] == [
        "| Part | Result |",
        "|---|---|",
        "| tests | FAILED with status 1, see build/gpu/tests.log, 1 failed, 1 passed, |",
        "| absent | not run: no-such-program is not installed |",
        "| a call | 3 µs |",
        "| timed | passes, |",
    ]
    assert gpu_report.main(["timed"]) == 0
    monkeypatch.setattr(gpu_report, "LIMIT_SECONDS", 0.1)
    assert gpu_report.main(["slow"]) == 1
