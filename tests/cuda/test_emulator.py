"""The emulator finds planted bugs, and under its sanitizers finds none in the real kernels."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.emulator.kernels import Module, sanitized_environment
from tests.selection import long_but

pytestmark = pytest.mark.builds
ROTATED = [*range(1, 64), 0]


def run_planted(name, *scalars, seed=0):
    out = np.zeros(64, np.int32)
    module = Module(Path(__file__).with_name("planted.cu").read_text())
    module.launch(name, 1, 64, (ctypes.c_void_p(out.ctypes.data), *scalars), seed)
    return out.tolist()


def run_sanitized(sanitizer, *arguments):
    environment = sanitized_environment(sanitizer)
    # ThreadSanitizer cannot map its memory under the address randomisation of newer kernels.
    command = ["setarch", "-R", sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_schedules_expose_a_missing_barrier():
    assert all(run_planted("correct", seed=seed) == ROTATED for seed in range(4))
    assert all(run_planted("missing_barrier", seed=seed) != ROTATED for seed in range(4))


@pytest.mark.parametrize(
    ("kernel", "problem"), [("divergent_barrier", "divergent barrier"), ("wrong_mask", "deadlock")]
)
def test_the_scheduler_finds_threads_that_never_meet(kernel, problem):
    with pytest.raises(RuntimeError, match=problem):
        run_planted(kernel)
    assert run_planted("correct") == ROTATED


def test_a_scalar_of_the_wrong_type_is_refused():
    assert run_planted("takes_a_scalar", np.int32(7)) == [7] * 64
    for scalar in (7, np.float32(7)):
        with pytest.raises(TypeError, match="takes_a_scalar takes"):
            run_planted("takes_a_scalar", scalar)


@pytest.mark.parametrize(
    ("sanitizer", "kernel", "report"),
    [
        ("thread", "missing_barrier", "data race"),
        ("thread", "missing_warp_barrier", "data race"),
        ("address", "stray_write", "heap-buffer-overflow"),
        ("address", "stray_shared_write", "global-buffer-overflow"),
    ],
)
def test_sanitizers_find_planted_bugs(sanitizer, kernel, report):
    code = f"""from tests.cuda.test_emulator import run_planted
run_planted("correct"), print("clean", flush=True), run_planted("{kernel}")"""
    done = run_sanitized(sanitizer, "-c", code)
    assert done.stdout == "clean\n"
    assert done.returncode
    assert report in done.stderr


@pytest.mark.parametrize("sanitizer", long_but(["address", "thread"], "address"))
def test_the_kernels_are_clean(sanitizer):
    tests = Path(__file__).with_name("test_kernels.py")
    done = run_sanitized(sanitizer, "-m", "pytest", "-qxs", "-m", "not (gpu or large)", tests)
    assert done.returncode == 0, done.stdout + done.stderr
