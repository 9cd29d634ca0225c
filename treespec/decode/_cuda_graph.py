"""Capturing on CUDA: the lines of the loop that no CPU reaches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

import torch

T = TypeVar("T")

_one_at_a_time = Lock()


class CudaGraphs:
    """Graphs that share one memory pool. So a replay overwrites the results of all the others."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()

    @staticmethod
    def obstacle(device: torch.device) -> str | None:
        return None if device.type == "cuda" else "the model is not on a GPU that CuPy can use"

    @contextmanager
    def capture_stream(self) -> Iterator[None]:
        """Warm up here too, as libraries keep a workspace for each stream."""
        own, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        with _one_at_a_time, torch.cuda.device(self.device):
            own.synchronize()
            try:
                with torch.cuda.stream(side):
                    yield
            finally:
                side.synchronize()

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Runs nothing. Returns the replay, and the result that each replay writes."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.current_stream().synchronize()
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            result = function()
        finally:
            graph.capture_end()
        return graph.replay, result


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
