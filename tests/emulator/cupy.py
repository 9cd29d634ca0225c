"""The part of CuPy that treespec calls, built on NumPy. It logs each operation on the device."""

import ctypes
import itertools
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.emulator.kernels import Module

__version__ = "emulated"


class Event(NamedTuple):
    kind: str  # "launch", "allocate", "upload" or "download"
    device: int
    kernel: str = ""
    blocks: int = 0
    stream: int = 0


log = []
schedules = itertools.count()  # Each launch runs its threads in another order.
current_devices = [0]
current_streams = [0]
captures = {}  # for each capturing stream, the recorded launches with their arguments


class Device:
    def __init__(self, device=None):
        self.id = current_devices[-1] if device is None else device

    def __enter__(self):
        current_devices.append(self.id)
        return self

    def __exit__(self, *error):
        current_devices.pop()

    def synchronize(self):
        """Launches have already run."""


class Stream:
    pointers = itertools.count(1000)

    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = next(self.pointers) if ptr is None else ptr

    @classmethod
    def from_external(cls, stream):
        version, pointer = stream.__cuda_stream__()
        assert version == 0
        return cls(ptr=pointer)

    def begin_capture(self):
        captures[self.ptr] = []

    def end_capture(self):
        launches = captures.pop(self.ptr)
        return SimpleNamespace(launch=lambda stream: [launch() for launch in launches])

    def synchronize(self):
        """Launches have already run."""

    def __enter__(self):
        current_streams.append(self.ptr)
        return self

    def __exit__(self, *error):
        current_streams.pop()


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda device: Stream(ptr=current_streams[-1]),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        driverGetVersion=lambda: 13000,
        memsetAsync=lambda address, value, size, stream: ctypes.memset(address, value, size),
        setDevice=lambda device: None,
        getDeviceProperties=lambda device: {"name": b"CPU emulator"},
    ),
)


class ndarray:
    """A device array. It has no buffer and no `__array__`, so the host cannot read it silently."""

    def __init__(self, memory, device):
        self._memory, self.device = memory, device
        self.shape, self.strides, self.dtype = memory.shape, memory.strides, memory.dtype
        self.nbytes = memory.nbytes
        self.data = SimpleNamespace(ptr=memory.ctypes.data if memory.size else 0)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        has_ellipsis = any(part is ... for part in index)
        return ndarray(self._memory[index if has_ellipsis else (*index, ...)], self.device)

    def __setitem__(self, index, value):
        self._memory[index] = value._memory if isinstance(value, ndarray) else value

    def set(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        log.append(Event("upload", self.device.id))
        self._memory[...] = array

    def get(self, *, out):
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        log.append(Event("download", self.device.id))
        out[...] = self._memory

    def reshape(self, *shape):
        return ndarray(self._memory.reshape(*shape), self.device)

    def swapaxes(self, first, second):
        return ndarray(self._memory.swapaxes(first, second), self.device)

    def view(self, dtype):
        return ndarray(self._memory.view(dtype), self.device)


def empty(shape, dtype):
    log.append(Event("allocate", Device().id))
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8)[:] = 0xA5
    return ndarray(memory, Device())


def asarray(array):
    if isinstance(array, ndarray):
        return array
    log.append(Event("upload", Device().id))
    return ndarray(np.array(array, order="C"), Device())


def asnumpy(array):
    log.append(Event("download", array.device.id))
    return array._memory.copy()


class RawModule:
    def __init__(self, *, code, options):
        self.module = Module(code, options)

    def get_function(self, name):
        loaded_on = Device().id

        def kernel(grid, block, args, *, stream):
            assert Device().id == loaded_on, "a kernel runs on the device that loaded it"
            log.append(Event("launch", loaded_on, name, grid[0], stream.ptr))
            launch = partial(self.module.launch, name, grid[0], block[0], args, next(schedules))
            if stream.ptr in captures:
                captures[stream.ptr].append(launch)
            else:
                launch()

        return kernel
