"""A fixed number of slots for requests, and each request's progress."""

import numpy as np
import torch

from treespec.decode._devices import HOST
from treespec.decode._protocols import State
from treespec.decode._request import Request
from treespec.decode._workspace import Workspace


class Slots:
    """The requests of a batch and their `State`.

    The arrays on the host are the source of truth. The `Speculator` advances them, and `upload`
    copies them to the device before a pass. A free slot has 0 `remaining` and takes no rows, and
    its KV cache stays as it was.
    """

    def __init__(self, workspace: Workspace, count: int, name: str = "state") -> None:
        self.workspace, self._name = workspace, name
        self.requests: list[Request | None] = [None] * count
        self.running: list[Request] = []  # in the order of their slots
        self.values = np.zeros((5, count), np.int64)
        self.root, self.past, self.position, self.remaining, self.seed = self.values
        self._is_shared = workspace.device == HOST and not workspace.captured
        if self._is_shared:
            self.state = State(*map(torch.from_numpy, self.values))
        else:
            self.state = State(*workspace.upload(name, self.values))

    def __len__(self) -> int:
        return len(self.requests)

    def put(self, first: int, requests: list[Request]) -> None:
        for slot, request in enumerate(requests, first):
            request.slot, self.requests[slot] = slot, request
        self.running = [each for each in self.requests if each is not None]

    def free(self, requests: list[Request]) -> None:
        for request in requests:
            self.requests[request.slot], self.remaining[request.slot] = None, 0
        self.running = [each for each in self.requests if each is not None]

    def fail(self, slot: int, error: Exception) -> None:
        if (request := self.requests[slot]) is not None:
            request.end("error", error)

    def upload(self) -> State:
        if not self._is_shared:
            self.workspace.upload(self._name, self.values)
        return self.state
