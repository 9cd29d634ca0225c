"""Where a step's trees and state live."""

from functools import cache

import torch

from treespec.core._accepted import Accepted
from treespec.core._kv import compact_kv

HOST = torch.device("cpu")


def state_device(device: torch.device) -> torch.device:
    """The model's device if the core can work there, and otherwise the host."""
    return device if has_kernels(device) else HOST


@cache
def has_kernels(device: torch.device) -> bool:
    """CuPy may be missing, or unable to compile for this GPU."""
    slots = torch.arange(3, device=device)
    try:
        compact_kv(slots, Accepted([0, 2, -1], [0, 0, -1], 2).to(slots), 0, axis=0)
    except Exception:
        return False
    return slots.tolist() == [0, 2, 2]


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device != HOST:  # Not every device has streams, but each finishes before it copies.
        torch.zeros(1, device=device).cpu()
