import os
import subprocess
import sys

import pytest


def run(*job, **environment):
    command = [sys.executable, "-m", "tests.ops.without_gpu", *job]
    subprocess.run(command, env=os.environ | environment, check=True)


@pytest.mark.large
@pytest.mark.long
def test_the_kernels_are_right_in_the_interpreter():
    run("interpret", TRITON_INTERPRET="1")


@pytest.mark.builds
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile_and_fit_in_shared_memory(architecture, tmp_path):
    run(architecture, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.builds
@pytest.mark.long
@pytest.mark.parametrize("architecture", [f"sm_{each}" for each in (75, 80, 86, 89, 90, 120)])
def test_so_does_each_dtype_key_mask_and_window(architecture, tmp_path):
    run(architecture, "sweep", TRITON_CACHE_DIR=str(tmp_path))
