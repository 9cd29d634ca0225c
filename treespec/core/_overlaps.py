"""Whether two arrays whose addresses interleave have any element in common."""

from types import SimpleNamespace

import numpy as np

Layout = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, itemsize, shape and strides
MOST_WORK = 10_000  # Real caches take a few steps. Layouts that take more count as shared.


def stand_in(layout: Layout) -> np.ndarray:
    """An array that must never be read, as its memory may be a device's."""
    address, itemsize, shape, strides = layout
    interface = {"data": (address, True), "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__=interface | {"shape": shape, "strides": strides})
    )


def share_elements(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.may_share_memory(first, second, max_work=MOST_WORK))  # type: ignore[arg-type]
