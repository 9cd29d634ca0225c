"""Check every kernel against the host's results on each GPU, and print a table of times."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import metadata
from time import perf_counter
from typing import Any

import numpy as np

from treespec import __version__
from treespec.cli._workloads import CoreStep, every_call, large_mask, same, timed_calls
from treespec.core._scan import vector_paths
from treespec.cuda import _driver
from treespec.cuda._launcher import import_cupy

VOCABULARY = 151_936
CONTEXT = 32_768  # the columns of the large mask
REPEATS, ROUNDS = 50, 5


class Mismatch(Exception):
    """A result differs from the host's."""


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no arguments."""


def run(options: Namespace, *, is_timed: bool = True) -> int:
    print("| Part | Result |\n|---|---|")
    python = f"Python {platform.python_version()}"
    packages = map(installed, ("numpy", "torch", "triton", "transformers"))
    print_row("software", ", ".join([f"treespec {__version__}", python, *packages]))
    print_row("host", f"{platform.machine()}, vector path: {vector_paths()[0]}")
    try:
        cupy = import_cupy()
        devices = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return report_no_gpu(str(error))
    if not devices:
        return report_no_gpu("CuPy found none")
    failures = sum(check_device(cupy, device, is_timed) for device in range(devices))
    print(f"\n{failures} checks FAILED" if failures else "\nEvery result equals the host's.")
    return int(failures > 0)


def print_row(part: str, result: str) -> None:
    print(f"| {part} | {' '.join(result.replace('|', '/').split())} |", flush=True)


def report_no_gpu(reason: str) -> int:
    """Reports that no GPU was checked. Returns the exit status, which is 1 if torch sees a GPU."""
    print(f"\nNo GPU was checked: {reason}")
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            print("FAILED: torch sees a GPU, and treespec's kernels cannot run on it")
            return 1
    return 0


def installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def check_device(cupy: Any, device: int, is_timed: bool = True) -> int:
    """Checks and times the kernels on one GPU, and returns the number of checks that failed."""
    runtime, by_driver = cupy.cuda.runtime, _driver.uses_driver()
    name = runtime.getDeviceProperties(device)["name"].decode()
    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    print_row(f"cuda:{device}", f"{name}, CUDA {major}.{minor}, CuPy {cupy.__version__}")
    with cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True) as stream:
        launches = f"launches by {'the driver' if by_driver else 'CuPy'}, from a new thread"
        checks: dict[str, Callable[[], str]] = {
            "every kernel, against the host's results": partial(check_kernels, cupy),
            "a step as a graph, on new inputs": partial(check_graph, cupy, stream),
            launches: partial(check_launcher, cupy, stream, by_driver),
        }
        if (failures := sum(not report(*each) for each in checks.items())) or not is_timed:
            return failures
        for part, call in timed_calls(cupy.asarray, VOCABULARY).items():
            failures += not report(part, partial(time_call, call, stream))
        return failures + (not report("a large mask", partial(time_mask, cupy, stream)))


def report(part: str, check: Callable[[], str]) -> bool:
    """Prints a check's row, and returns whether it passed."""
    try:
        print_row(part, check())
    except Exception as error:  # Any error is reported as a failed check.
        print_row(part, f"FAILED: {type(error).__name__}: {error}")
        return False
    return True


def check_kernels(cupy: Any) -> str:
    expected, found = (every_call(put, VOCABULARY) for put in (np.array, cupy.asarray))
    if wrong := [name for name in found if not same(expected[name](), found[name](), cupy.asnumpy)]:
        raise Mismatch(", ".join(wrong))
    return f"all {len(found)} calls pass"


def check_graph(cupy: Any, stream: Any) -> str:
    host, step = (CoreStep(put, 1, VOCABULARY, layers=32) for put in (np.array, cupy.asarray))
    host.run()
    step.run()  # Kernels compile at their first call, which must come before the capture.
    graph = captured(step.run, stream)
    for seed in (1, 2, 3):
        host.refill(seed)
        step.refill(seed)
        host.run()
        graph.launch(stream)
        compare(cupy, host, step)
    return "passes"


def check_launcher(cupy: Any, stream: Any, by_driver: bool) -> str:
    """Checks launches from a new thread, where the launcher must set the CUDA context itself."""
    host, step = (CoreStep(put, 1, 64, layers=1) for put in (np.array, cupy.asarray))
    host.run()
    stream.synchronize()  # The thread launches on the default stream.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step.run).result()
    cupy.cuda.Device().synchronize()
    compare(cupy, host, step)
    if by_driver and not _driver.uses_driver():
        raise RuntimeError("the driver refused a launch, and CuPy took over")
    return "pass"


def compare(cupy: Any, host: CoreStep, step: CoreStep) -> None:
    if not same(host.results(), step.results(), cupy.asnumpy):
        raise Mismatch("the step")


def time_call(call: Callable[[], Any], stream: Any) -> str:
    host = microseconds(repeated(call), stream, waits=False)
    return f"{host:.1f} µs on the host, {on_card(call, stream):.1f} µs on the card"


def time_mask(cupy: Any, stream: Any) -> str:
    write, mask = large_mask(cupy.asarray, CONTEXT)
    memset = partial(cupy.cuda.runtime.memsetAsync, mask.data.ptr, 1, mask.nbytes, stream.ptr)
    ours, floor = on_card(write, stream), on_card(memset, stream)
    return f"{mask.nbytes >> 20} MiB in {ours:.0f} µs, {ours / floor:.2f} times `memset`'s time"


def repeated(call: Callable[[], Any]) -> Callable[[], Any]:
    """So few launches fit in the driver's queue, and none of them blocks."""
    return lambda: [call() for _ in range(REPEATS)]


def captured(call: Callable[[], Any], stream: Any) -> Any:
    stream.begin_capture()
    try:
        call()
    finally:
        graph = stream.end_capture()
    return graph


def on_card(call: Callable[[], Any], stream: Any) -> float:
    """Times a call inside a graph. Its inputs come from the card's L2 cache, if they fit there."""
    return microseconds(
        partial(captured(repeated(call), stream).launch, stream), stream, waits=True
    )


def microseconds(calls: Callable[[], Any], stream: Any, *, waits: bool) -> float:
    """Returns the best round's time for one of the `REPEATS` calls that `calls` makes."""
    times = []
    for _ in range(ROUNDS):
        stream.synchronize()
        start = perf_counter()
        calls()
        if waits:
            stream.synchronize()
        times.append(perf_counter() - start)
    return min(times) / REPEATS * 1e6
