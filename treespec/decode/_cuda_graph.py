"""CUDA graph capture. Only this part of the loop needs a GPU, or a stand-in for `torch.cuda`."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from treespec.cuda._launcher import import_cupy
from treespec.decode._card_memory import make_room, no_capture
from treespec.decode._devices import kernel_problem

T = TypeVar("T")


def obstacle(device: torch.device) -> str | None:
    """Returns why steps on `device` cannot be captured, or None if they can."""
    if device.type != "cuda":
        return "the model is not on a GPU"
    if (problem := kernel_problem(device)) is None:
        return None
    extra = f"cuda{str(torch.version.cuda).partition('.')[0]}"
    return (
        f"its CUDA kernels do not run ({problem}). They need CuPy, from treespec's extra `{extra}`"
    )


class GraphPool:
    """A memory pool to capture graphs in, with a stream that no other pool uses.

    The graphs share the pool's memory, so a replay overwrites the results of all the others.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nbytes = 0  # GPU memory that the pool has reserved
        self._memory: _PrivatePool | None = None

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Captures `function` without running its kernels. It must have run once before.

        Returns a function that replays the graph, and the result that each replay overwrites.
        """
        with no_capture, torch.cuda.device(self.device):
            with suppress(torch.OutOfMemoryError):
                return self._capture(function)
            # When memory runs out torch empties its cache and tries again, but not in a capture.
            make_room()
            torch.cuda.empty_cache()
            return self._capture(function)

    def _capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        if self._memory is None:
            if idle := _idle_streams[self.device]:
                torch.cuda.empty_cache()  # Their pools are released, but stay reserved until then.
            self._stream, self._memory = (
                idle.pop() if idle else _CaptureStream(self.device),
                _PrivatePool(),
            )
        with self._stream.current():
            reserved = torch.cuda.memory_reserved(self.device)
            try:
                graph, result = self._memory.capture(function)
            finally:
                self.nbytes += max(0, torch.cuda.memory_reserved(self.device) - reserved)
        return graph.replay, result

    def __del__(self) -> None:
        if self._memory is not None:
            with no_capture:
                self._memory = None
                _idle_streams[self.device].append(self._stream)


class _PrivatePool:
    """One of torch's private pools.

    torch releases a pool with its last graph, and then refuses to capture in it again. So the first
    graph stays here for as long as the pool is wanted.
    """

    def __init__(self) -> None:
        self._id = torch.cuda.graph_pool_handle()
        self._first: Any = None

    def capture(self, function: Callable[[], T]) -> tuple[Any, T]:
        graph = torch.cuda.CUDAGraph()
        self._first = self._first or graph
        with _no_collection():
            # This may make tensors for the random generator, which every later capture writes to.
            with torch.inference_mode(False):
                graph.capture_begin(self._id, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                self._end(graph)

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA refused something in the capture, and torch's allocator still takes it to be on.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._id)
                torch._C._cuda_releasePool(torch.cuda.current_device(), self._id)
            raise


class _CaptureStream:
    """A stream to capture on. torch's own will not do, as it hands out the same 32 in turn.

    torch gives each stream a cuBLAS workspace, whose address the graphs record. It frees that
    workspace when any graph of the stream is destroyed, and whenever `torch.compile` records a
    graph. So the workspace is put in a private pool that is never released, where it stays valid.
    For that reason a stream is never destroyed, and passes to another `GraphPool` instead.
    """

    def __init__(self, device: torch.device) -> None:
        cuda = import_cupy().cuda
        with cuda.Device(device.index):
            self._owner = cuda.Stream(non_blocking=True)
        self._stream = torch.cuda.ExternalStream(self._owner.ptr, device)
        self._memory = _PrivatePool()
        with torch.inference_mode(False):
            self._matrix = torch.zeros(16, 16, device=device)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._multiply()  # cuBLAS cannot set itself up for a thread during a capture.
        with torch.cuda.stream(self._stream):
            try:
                # Destroying this graph frees the workspace, so it is held until the block ends.
                _held = self._memory.capture(self._multiply)
                yield
            except BaseException:
                # If CUDA refused a capture, torch draws no random number until another has ended.
                self._memory.capture(self._multiply)
                raise
            finally:
                self._stream.synchronize()

    def _multiply(self) -> None:
        """Uses cuBLAS, and cuBLASLt for the bias. Each may have a workspace."""
        torch.addmm(self._matrix[0], self._matrix, self._matrix.mm(self._matrix))


_idle_streams: defaultdict[torch.device, list[_CaptureStream]] = defaultdict(list)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Turns the garbage collector off. If it destroyed an old graph, the capture would fail."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
