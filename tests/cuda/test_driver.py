"""Tests the launcher against a fake CUDA driver, which passes each launch to the emulator."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import treespec as ts
from tests.emulator import cupy, kernels
from treespec.cli import _doctor
from treespec.cli._workloads import CoreStep, every_call, same
from treespec.cuda import _driver, _launcher

pytestmark = pytest.mark.builds


class Driver:
    def __init__(self, monkeypatch):
        self.library = kernels.build(Path(__file__).with_name("driver.cpp").read_text(), [])
        self.functions, self.launches, self.status = {}, [], 0
        self.callback = CFUNCTYPE(c_int, c_void_p, c_uint, c_uint, c_void_p, c_void_p)(self.run)
        c_void_p.in_dll(self.library, "run").value = ctypes.cast(self.callback, c_void_p).value
        load = _launcher._kernel

        def with_handle(name, device):
            kernel, handle = load(name, device), c_void_p(1 + device)  # the context is 1 + device
            kernel.kernel = SimpleNamespace(ptr=ctypes.addressof(handle))
            self.functions[kernel.kernel.ptr] = name, device, handle
            return kernel

        monkeypatch.setattr(_launcher, "_kernel", with_handle)
        monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda at: self.enter(1 + at))
        monkeypatch.setattr(_driver, "DRIVER", str(self.library._name))

    def enter(self, context):
        self.library.cuCtxSetCurrent(c_void_p(context))

    def context(self):
        self.library.cuCtxGetCurrent(ctypes.byref(found := c_void_p()))
        return found.value

    def run(self, function, blocks, threads, stream, parameter):
        if not self.status:
            name, device, _ = self.functions[function]
            file, kernel = name.split(".")
            module = _launcher._module(file).module
            ((_, size),) = module.parameters(kernel)
            job = np.frombuffer(ctypes.string_at(parameter, size), (np.void, size))
            launch = lambda: module.launch(kernel, blocks, threads, (job,), 2)  # noqa: E731
            self.launches.append((device, stream or 0))
            cupy.captures[stream].append(launch) if stream in cupy.captures else launch()
        return self.status


@pytest.fixture
def driver(monkeypatch, device_log):
    driver = Driver(monkeypatch)
    assert _driver.use_driver(_driver.DRIVER)
    yield driver
    _driver.use_driver(None)


def by_cupy(log):
    return [event for event in log if event.kind == "launch"]


def test_every_kernel_equals_the_host(driver, device_log):
    expected = every_call(np.array, 2100)
    for name, call in every_call(cupy.asarray, 2100).items():
        assert same(expected[name](), call(), cupy.asnumpy), name
    assert len(driver.launches) > len(expected)
    assert not by_cupy(device_log)


def test_a_launch_runs_no_python_but_to_ask_cupy_for_its_stream(driver):
    step, frames = CoreStep(cupy.asarray, 1, 2100, layers=2), []
    step.run()
    driver.launches.clear()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        step.run()
    finally:
        sys.setprofile(None)
    own = {
        code.co_name for code in frames if "/treespec/" in code.co_filename.rpartition("tests")[2]
    }
    assert len(driver.launches) == 6
    assert own <= {"run", "stream", "is_cupy", "is_tensor", "place_for"}


def test_a_launch_goes_to_its_arrays_device_and_leaves_the_context_as_it_was(driver):
    with cupy.cuda.Device(1):
        beams = cupy.asarray([[1, 2], [1, 3]])
    owners = ts.prefix_tree(beams)

    def again(context):
        driver.enter(context)
        with cupy.cuda.Stream() as stream:
            ts.prefix_tree(beams, out=owners)
        assert (driver.context(), driver.launches[-1]) == (context, (1, stream.ptr))

    again(1), again(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(again, None).result()  # A new thread has no context.
    assert cupy.asnumpy(owners).tolist() == [[0, 0], [0, 1]]


def test_cupy_takes_over_if_a_first_launch_fails(driver, device_log):
    driver.status, beams = 400, cupy.asarray([[1, 2], [1, 3]])
    with pytest.warns(RuntimeWarning, match="through CuPy.* error 400"):
        assert cupy.asnumpy(ts.prefix_tree(beams)).tolist() == [[0, 0], [0, 1]]
    driver.status = 0
    ts.prefix_tree(beams)
    assert (len(by_cupy(device_log)), driver.launches) == (2, [])


def test_a_later_failure_is_an_error(driver):
    beams = cupy.asarray([[1]])
    ts.prefix_tree(beams)
    driver.status = 700
    with pytest.raises(RuntimeError, match=r"beams\.prefix_tree: driver error 700"):
        ts.prefix_tree(beams)


@pytest.mark.parametrize(("value", "printed"), [("", "True"), ("cupy", "False"), ("x", '"cupy"')])
def test_the_switch(driver, monkeypatch, value, printed):
    from tests.core.test_arrays import run_python

    monkeypatch.setenv("TREESPEC_LAUNCH", value)
    code = f"from treespec.cuda import _driver as d; d.DRIVER = {_driver.DRIVER!r}"
    done = run_python(code + "; print(d.uses_driver())")
    assert printed in done.stdout + done.stderr


def test_the_doctor_checks_it(driver, monkeypatch, capsys):
    monkeypatch.setattr(_doctor, "VOCABULARY", 2100)
    monkeypatch.setattr(_doctor, "REPEATS", 1)
    monkeypatch.setattr(_doctor, "every_call", lambda *_: {})
    assert _doctor.check_device(cupy, 0) == 0
    assert "launches by the driver" in capsys.readouterr().out
    driver.status = 1
    _driver.use_driver(_driver.DRIVER)
    with pytest.warns(RuntimeWarning):
        assert _doctor.check_device(cupy, 0) == 1
    assert "the driver refused" in capsys.readouterr().out
