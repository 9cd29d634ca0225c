import os
import subprocess
import sys

import pytest

from tests.selection import long_but


def run(job, **environment):
    command = [sys.executable, "-m", "tests.ops.without_gpu", job]
    subprocess.run(command, env=os.environ | environment, check=True)


@pytest.mark.large
@pytest.mark.long
def test_the_kernels_are_right_in_the_interpreter():
    run("interpret", TRITON_INTERPRET="1")


@pytest.mark.builds
@pytest.mark.parametrize("architecture", long_but(["sm_80", "sm_90"], "sm_90"))
def test_the_kernels_compile_and_fit_in_shared_memory(architecture, tmp_path):
    run(architecture, TRITON_CACHE_DIR=str(tmp_path))
