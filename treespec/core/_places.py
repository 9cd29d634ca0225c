"""A Place is an array library together with a device.

This module and `_arrays` are the only code in the core that tells the libraries apart.
"""

import sys
from functools import cache
from typing import Any

import numpy as np

from treespec.cuda._launcher import import_cupy

HOST = -1
# In the order of the TS_ codes.
DTYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "bool", "another dtype"),
)


class Place:
    """NumPy on the host, and the base class of the other places."""

    def __init__(self, device: int = HOST) -> None:
        self.device = device

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Memory to write a result into. `dtype` is a name, or one of this library's dtypes."""
        return np.empty(shape, _numpy_dtype(dtype))

    def export(self, array: Any, dtype: Any = None) -> Any:
        """Converts an array from `empty` or `upload` into the type that the caller gets.

        `dtype` is what `empty` was asked for. Integers and booleans can do without it.
        """
        return array

    def upload(self, array: np.ndarray) -> Any:
        return array

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def write(self, target: Any, source: np.ndarray) -> None:
        """Copies into an array from `empty`, on the current stream. It does not wait."""
        raise TypeError("the host needs no copies")

    def read(self, source: Any, target: np.ndarray) -> None:
        """Copies from an array from `empty`, once the current stream has written it."""
        raise TypeError("the host needs no copies")

    def shortlist(self, logits: Any, count: int) -> tuple[Any, Any]:
        """Returns (logits, tokens) on the host, with at least the top `count` of each row."""
        values = self.download(logits)
        return values, np.broadcast_to(np.arange(values.shape[-1]), values.shape)

    def stream(self) -> int:
        raise TypeError("the host has no CUDA stream")


class TorchHost(Place):
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return _torch_empty(shape, dtype, "cpu")

    def export(self, array: Any, dtype: Any = None) -> Any:
        return sys.modules["torch"].from_numpy(array) if isinstance(array, np.ndarray) else array


class CuPy(Place):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self.cupy = import_cupy()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        with self.cupy.cuda.Device(self.device):
            return self.cupy.empty(shape, _numpy_dtype(dtype))

    def upload(self, array: np.ndarray) -> Any:
        with self.cupy.cuda.Device(self.device):
            return self.cupy.asarray(array)

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(self.cupy.asnumpy(array))

    def write(self, target: Any, source: np.ndarray) -> None:
        with self.cupy.cuda.Device(self.device):
            target.set(source)

    def read(self, source: Any, target: np.ndarray) -> None:
        source.get(out=target)

    def stream(self) -> int:
        return int(self.cupy.cuda.get_current_stream(self.device).ptr)


class TorchCuda(Place):
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return _torch_empty(shape, dtype, f"cuda:{self.device}")

    def upload(self, array: np.ndarray) -> Any:
        return sys.modules["torch"].tensor(array, device=f"cuda:{self.device}")

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array.cpu().numpy())

    def write(self, target: Any, source: np.ndarray) -> None:
        # CUDA stages pageable memory before it returns, so `source` may be reused at once.
        target.copy_(sys.modules["torch"].from_numpy(source), non_blocking=True)

    def read(self, source: Any, target: np.ndarray) -> None:
        sys.modules["torch"].from_numpy(target).copy_(source)

    def shortlist(self, logits: Any, count: int) -> tuple[Any, Any]:
        values, tokens = logits.detach().topk(count)
        return values.cpu(), tokens.cpu()

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)


class Foreign(Place):
    """Any other DLPack library. NumPy or CuPy holds the memory, and the library imports it."""

    def __init__(self, device: int, namespace: Any) -> None:
        super().__init__(device)
        self.holder = NUMPY if device == HOST else _place(CuPy, device)
        self.namespace = namespace

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        name = dtype_name(dtype)
        return self.holder.empty(shape, _carrier(name) or name)

    def export(self, array: Any, dtype: Any = None) -> Any:
        imported = self.namespace.from_dlpack(array)
        if dtype is None or not _carrier(name := dtype_name(dtype)):
            return imported
        return imported.view(getattr(self.namespace, name))

    def upload(self, array: np.ndarray) -> Any:
        return self.holder.upload(array)

    def download(self, array: Any) -> np.ndarray:
        return self.holder.download(array)

    def write(self, target: Any, source: np.ndarray) -> None:
        self.holder.write(target, source)

    def read(self, source: Any, target: np.ndarray) -> None:
        self.holder.read(source, target)

    def stream(self) -> int:
        return self.holder.stream()


NUMPY = Place()


@cache
def _place(kind: type[Place], *where: Any) -> Place:
    return kind(*where)


def place_for(array: Any, device: int) -> Place:
    """The place of `array`, which is on `device`. Results are allocated there."""
    if is_tensor(array):
        return _place(TorchHost if device == HOST else TorchCuda, device)
    native = isinstance(array, np.ndarray) or is_cupy(array)
    if not native and hasattr(array, "__dlpack__") and hasattr(array, "__array_namespace__"):
        return _place(Foreign, device, array.__array_namespace__())
    return NUMPY if device == HOST else _place(CuPy, device)


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_immutable(array: Any) -> bool:
    """Whether the array's copies and lazy results share its memory, although DLPack does not say.

    A write into such an array would change those too.
    """
    return _is_immutable(type(array))  # type: ignore[arg-type]


@cache
def _is_immutable(kind: type) -> bool:
    return any(base.__module__.startswith(("jax", "mlx.")) for base in kind.__mro__)


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"cuda:{device}"


def dtype_name(dtype: Any) -> str:
    """The name of any library's dtype, without the library: "float32", for example."""
    text = str(dtype).removeprefix("torch.").removeprefix("mlx.core.")
    if text == "bfloat16" or type(dtype).__module__ in ("torch", "mlx.core"):
        return text
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return repr(dtype)


def _carrier(name: str) -> str | None:
    """The integers that carry a float's bits, if NumPy cannot export that float through DLPack."""
    return "uint16" if name == "bfloat16" else "uint8" if name.startswith("float8_") else None


def _numpy_dtype(dtype: Any) -> Any:
    try:
        return np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"NumPy and CuPy have no dtype {dtype} until ml_dtypes is imported"
        ) from None


def _torch_empty(shape: tuple[int, ...], dtype: Any, device: str) -> Any:
    torch = sys.modules["torch"]
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return torch.empty(shape, dtype=dtype, device=device)
