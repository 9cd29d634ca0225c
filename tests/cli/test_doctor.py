import subprocess
import sys

import pytest

from tests.emulator import cupy
from treespec.cli import _doctor


@pytest.fixture
def emulated(device_log, monkeypatch):
    monkeypatch.setattr(_doctor, "VOCABULARY", 2100)
    monkeypatch.setattr(_doctor, "CONTEXT", 70)
    monkeypatch.setattr(_doctor, "REPEATS", 1)
    monkeypatch.setattr(_doctor, "ROUNDS", 1)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = subprocess.check_output([sys.executable, "-m", "treespec", "doctor"], text=True)
    assert "vector path: " in printed
    assert "No GPU was checked" in printed


@pytest.mark.kernels
def test_a_sound_device_passes(cli, emulated):
    status, out, _ = cli("doctor")
    assert status == 0
    table = out.partition("\n\n")[0].splitlines()
    assert {line.count("|") for line in table} == {3}
    assert "| cuda:0 | CPU emulator, CUDA 13.0, CuPy emulated |" in table
    assert "all 27 calls pass" in out
    assert (out.count("µs on the card"), out.count("times `memset`")) == (9, 1)


@pytest.mark.kernels
def test_a_kernel_that_does_nothing_is_a_mismatch(cli, emulated, monkeypatch):
    launch = cupy.Module.launch
    monkeypatch.setattr(
        cupy.Module,
        "launch",
        lambda self, name, *rest: name == "unpack" or launch(self, name, *rest),
    )
    status, out, _ = cli("doctor")
    assert status == 1
    assert "FAILED: Mismatch: unpack, gather_path |" in out


def test_a_gpu_that_it_cannot_check_is_a_failure(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert _doctor.report_no_gpu("no CuPy") == 1
