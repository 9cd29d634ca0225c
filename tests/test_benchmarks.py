"""A ratio means something only if both sides do the same job. No time is read here."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import treespec
from bench import costs, gpu_model, gpu_report, random_models, ratios
from bench.suite import drafting, engines, floors, gpu
from tests.hf import tiny
from treespec.hf import Stats, generate

pytestmark = pytest.mark.large
ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "kind", [each for each in ratios.benchmarks() if not getattr(each, "needs_gpu", True)]
)
def test_no_case_skips_and_its_baseline_gives_our_result(kind):
    for case in ratios.cases(kind):
        (benchmark := kind()).setup(*case)  # which asserts it
        benchmark.teardown(*case)


@pytest.mark.parametrize(
    ("name", "kind", "case"),
    [
        ("Speculator", drafting.SpeculatorStep, (1, "sized")),
        ("paged_slots", engines.PagedSlots, (None,)),
        ("accept_sampled", floors.SmallCall, ("accept_sampled", "numpy")),
    ],
)
def test_a_case_skips_on_a_commit_that_lacks_its_name(name, kind, case, monkeypatch):
    monkeypatch.delattr(treespec, name)
    with pytest.raises(NotImplementedError, match=f"newer commit.*{name}"):
        kind().setup(*case)


def python(code, *words):
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{code}", *words]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_without_torch_only_the_cases_of_its_tensors_and_of_the_gpu_skip():
    skipped = python("""
from bench import ratios
for kind in ratios.benchmarks():
    for case in ratios.cases(kind) if hasattr(kind, "setup") else ():
        try:
            kind().setup(*case)
        except NotImplementedError as error:
            print(kind.__name__, *case, error, sep=",")
""")
    allowed = r"(.*,(torch|bfloat16)|TensorAccess.*),needs torch|.*,needs a GPU and CuPy"
    assert [each for each in skipped.splitlines() if not re.fullmatch(allowed, each)] == []
    assert "WholeStep" in skipped


def test_a_version_changes_with_what_is_timed_and_with_nothing_else(tmp_path):
    suite, found = shutil.copytree(ROOT / "bench/suite", tmp_path / "suite"), tmp_path / "found"

    def versions():
        python("from asv_runner.discovery import _discover; _discover(sys.argv[1:])", suite, found)
        return {(each["name"], each["version"]) for each in json.loads(found.read_text())}

    before = versions()
    for name, old, new in [
        ("engines.py", "tree[2:6]", "tree[2:7]"),
        ("floors.py", "bit_mask(tree, out=bits)", "bit_mask(tree)"),
        ("building.py", "[0.3] * 11", "[0.4] * 11"),
        ("building.py", "Random beams like", "Beams like"),
        ("accepting.py", "# The lead token has", "# It has"),
    ]:
        text = (suite / name).read_text()
        assert old in text
        (suite / name).write_text(text.replace(old, new))
    small_calls = {"SmallCall", "TensorAccess", "TensorAccessBesideThread"}
    changed = {name.split(".")[1] for name, _ in versions() - before}
    assert changed == {"Slice", "BestFirst", "Prune", *small_calls}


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
