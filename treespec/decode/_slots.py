"""A fixed number of places for requests, and where each one's text has got to."""

import numpy as np

from treespec.decode._protocols import State
from treespec.decode._request import Request
from treespec.decode._workspace import Workspace


class Slots:
    """The host holds the true `State`, as arrays, and copies it to the device before a pass.

    A slot that is free has nothing `remaining`, and takes no rows. Its cache stays as it was.
    """

    def __init__(self, workspace: Workspace, count: int, name: str = "state") -> None:
        self.workspace, self._name = workspace, name
        self.requests: list[Request | None] = [None] * count
        self._values = np.zeros((5, count), np.int64)
        self.root, self.past, self.position, self.remaining, self.seed = self._values
        self.state = State(*workspace.upload(name, self._values))

    def __len__(self) -> int:
        return len(self.requests)

    def running(self) -> list[Request]:
        return [each for each in self.requests if each is not None]

    def upload(self) -> State:
        self.workspace.upload(self._name, self._values)
        return self.state
