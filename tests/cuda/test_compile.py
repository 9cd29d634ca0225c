import re
import subprocess
import sys

import pytest

from tests.selection import long_but
from treespec.cuda._launcher import SOURCES


@pytest.mark.builds
@pytest.mark.parametrize("architecture", long_but(["sm_80", "sm_90", "sm_100"], "sm_90"))
def test_every_kernel_compiles_without_spills(architecture):
    command = [sys.executable, "-m", "tests.cuda.nvrtc", architecture]
    report = subprocess.check_output(command, text=True)
    kernels = sum(source.read_text().count("TS_KERNEL(") for source in SOURCES.glob("*.cu"))
    assert report.count("Compiling entry function") == kernels
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert "warning" not in report
