import os
import subprocess
import sys

import pytest


def run(job, **environment):
    command = [sys.executable, "-m", "tests.ops.without_gpu", job]
    subprocess.run(command, env=os.environ | environment, check=True)


@pytest.mark.large
def test_the_kernels_are_right_in_the_interpreter():
    run("interpret", TRITON_INTERPRET="1")


@pytest.mark.builds
@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.long), "sm_90"])
def test_the_kernels_compile_and_fit_in_shared_memory(architecture, tmp_path):
    run(architecture, TRITON_CACHE_DIR=str(tmp_path))
