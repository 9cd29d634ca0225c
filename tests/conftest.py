import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests import libraries
from tests.emulator import cupy as emulated_cupy

if not libraries.HAS_GPU:
    sys.modules["cupy"] = emulated_cupy

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not libraries.HAS_GPU:
        pytest.skip("needs a GPU")
    if "device_log" in item.fixturenames and libraries.HAS_GPU:
        pytest.skip("reads the emulator's log, and the GPU takes the emulator's place")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped((yield), may_skip=item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped((yield), may_skip=False)


def failed_if_skipped(report, may_skip):
    if report.skipped and os.environ.get("CI") and not (may_skip or libraries.HAS_GPU):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


HOSTS = [libraries.NumPy, libraries.Torch]
DEVICES = [
    pytest.param(libraries.CuPy, marks=pytest.mark.kernels),
    pytest.param(libraries.TorchCuda, marks=[pytest.mark.kernels, pytest.mark.gpu]),
]


@pytest.fixture(params=HOSTS + DEVICES)
def lib(request):
    """Each array library, on the host and on a real or emulated GPU."""
    return request.param()


@pytest.fixture(params=HOSTS)
def host(request):
    return request.param()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param()


@pytest.fixture
def device_log():
    """What the emulated device was asked to do."""
    emulated_cupy.log.clear()
    return emulated_cupy.log


@pytest.fixture
def long_packages(monkeypatch):
    """Imports from the separate folder that `make test-long` fills, with JAX and llama.cpp."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "long"))
    return pytest.importorskip


@pytest.fixture
def rng():
    return np.random.default_rng(0)
