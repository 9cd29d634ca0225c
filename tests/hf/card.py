"""Stands in for `torch.cuda`: its memory, streams and graphs, with the ways in which they go wrong.

- torch hands out the same 32 streams in turn.
- A stream gets a cuBLAS workspace at its first matrix product, and graphs record its address.
  Destroying a graph frees its stream's workspace, and `torch.compile` frees them all.
- A pool is released with its last graph, but stays reserved until the cache is emptied. torch does
  that by itself when memory runs out, except during a capture.
- Destroying a graph fails a capture that is under way.
"""

import itertools
from contextlib import ExitStack, contextmanager, nullcontext
from threading import RLock, local
from types import SimpleNamespace
from weakref import WeakSet, finalize

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.linear


class Pool:
    def __init__(self):
        self.graphs, self.reserved, self.is_freed = WeakSet(), 0, False


class Block:
    """A cuBLAS workspace. It lasts until it is freed, or in a pool as long as the pool."""

    def __init__(self, pool):
        self.pool, self.is_freed = pool, False

    @property
    def is_valid(self):
        return not (self.pool or self).is_freed


class Stream:
    workspace = None

    def synchronize(self):
        pass

    def free_workspace(self):
        if self.workspace is not None:
            self.workspace.is_freed, self.workspace = True, None


class Products(TorchDispatchMode):
    """Gives a stream its workspace."""

    def __init__(self, cuda, stream):
        super().__init__()
        self.cuda, self.stream = cuda, stream

    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op.overloadpacket in PRODUCTS:
            graph = self.cuda.thread.capturing
            self.stream.workspace = self.stream.workspace or Block(graph and graph.pool)
            if graph is not None:
                graph.workspace = self.stream.workspace
        return op(*args, **options or {})


class Thread(local):
    stream = capturing = None


class Torch:
    """torch, with some of its names replaced."""

    def __init__(self, **names):
        vars(self).update(names)

    def __getattr__(self, name):
        return getattr(torch, name)


class Cuda:
    device = staticmethod(lambda _: nullcontext())
    current_device = staticmethod(lambda: 0)
    total = 80 * 2**30
    destroying_frees_workspace = True  # It does from torch 2.12 on.

    def __init__(self, recorder):
        """`recorder` makes the object that records a graph's operations and replays them."""
        self.recorder, self.thread, self.observers = recorder, Thread(), []
        self.allocator = RLock()  # torch's allocator may be called from any thread.
        self.pools, self.allocated, self.peak = [], 0, 0
        self.streams = [Stream() for _ in range(32)]
        self.turns = itertools.cycle(self.streams[:])
        self.captures = self.replays = 0
        self.is_capturing = self.is_spoiled = False

    def torch(self):
        private = SimpleNamespace(
            _cuda_attach_out_of_memory_observer=self.observers.append,
            _cuda_endAllocateToPool=lambda *_: None,
            _cuda_releasePool=lambda *_: None,
        )
        return Torch(cuda=self, zeros=self.zeros, _C=private)

    def cupy(self):
        def new_stream(non_blocking):
            self.streams.append(Stream())
            return SimpleNamespace(ptr=len(self.streams) - 1)

        return SimpleNamespace(cuda=SimpleNamespace(Device=self.device, Stream=new_stream))

    # Memory

    def zeros(self, *shape, **options):
        """Makes a tensor that counts as being on the card."""
        tensor = torch.zeros(*shape, **options)
        self.allocate(tensor.untyped_storage(), tensor.nbytes)
        return tensor

    def allocate(self, owner, nbytes):
        """Takes that much of the card's memory, for as long as `owner` lives."""
        self.make_sure_of(nbytes)
        self.count(nbytes)
        finalize(owner, self.count, -nbytes)

    def count(self, nbytes):
        with self.allocator:
            self.allocated += nbytes
            self.peak = max(self.peak, self.allocated)

    def make_sure_of(self, nbytes):
        if nbytes > self.mem_get_info()[0] and not self.is_capturing:
            self.empty_cache()
        if nbytes > self.mem_get_info()[0]:
            for observer in self.observers:
                observer(0, nbytes, 0, 0)
            raise torch.OutOfMemoryError(f"tried to allocate {nbytes} bytes")

    def empty_cache(self):
        with self.allocator:
            for pool in self.pools:
                pool.is_freed = not pool.graphs
            self.pools = [pool for pool in self.pools if not pool.is_freed]

    def memory_reserved(self, device=None):
        with self.allocator:
            return self.allocated + sum(pool.reserved for pool in self.pools)

    def max_memory_allocated(self, device=None):
        return self.peak

    def mem_get_info(self, device=None):
        return self.total - self.memory_reserved(), self.total

    def graph_pool_handle(self):
        return Pool()

    # Streams

    def Stream(self, device=None):
        return next(self.turns)

    def ExternalStream(self, pointer, device):
        return self.streams[pointer]

    @contextmanager
    def stream(self, stream):
        outer, self.thread.stream = self.thread.stream, stream
        try:
            with Products(self, stream):
                yield
        finally:
            self.thread.stream = outer

    def compile_a_model(self):
        """Does what `torch.compile` does when it records a graph."""
        for stream in self.streams:
            stream.free_workspace()
        self.empty_cache()

    # Graphs

    def is_current_stream_capturing(self):
        return self.thread.capturing is not None

    def CUDAGraph(self):
        return CudaGraph(self)


class CudaGraph:
    def __init__(self, cuda):
        self.cuda, self.graph, self.stream, self.workspace = cuda, cuda.recorder(), None, None

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        with cuda.allocator:
            if pool not in cuda.pools:
                cuda.pools.append(pool)
            else:
                assert pool.graphs, "torch cannot capture in a pool that it has released"
            pool.graphs.add(self)
        self.pool, self.stream, self.recording = pool, cuda.thread.stream, ExitStack()
        cuda.captures += 1
        cuda.thread.capturing, cuda.is_capturing, cuda.is_spoiled = self, True, False
        self.recording.enter_context(self.graph.recording())

    def capture_end(self):
        cuda, pool = self.cuda, self.pool
        self.recording.close()
        try:
            needed = sum(each.nbytes for graph in pool.graphs for each in graph.graph.made)
            cuda.make_sure_of(needed - pool.reserved)
            pool.reserved = max(pool.reserved, needed)
        except torch.OutOfMemoryError:
            self.graph.made.clear()
            raise
        finally:
            cuda.thread.capturing, cuda.is_capturing = None, False
        if cuda.is_spoiled:
            raise RuntimeError("a graph was destroyed during the capture")

    def replay(self):
        """Graphs share a memory pool, so a replay overwrites the other graphs' results."""
        assert self.workspace is None or self.workspace.is_valid, "its workspace has been freed"
        self.cuda.replays += 1
        with torch.inference_mode():
            with self.cuda.allocator:
                made = [each for graph in self.pool.graphs for each in graph.graph.made]
            for tensor in made:
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
            self.graph.replay()

    def __del__(self):
        if self.stream is not None and self.cuda.destroying_frees_workspace:
            self.stream.free_workspace()
        self.cuda.is_spoiled |= self.cuda.is_capturing
