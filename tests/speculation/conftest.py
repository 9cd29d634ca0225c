import numpy as np
import pytest

from treespec.speculation import _planner, _speculator


class Clock:
    """Made-up time, on a machine that slows down, is noisy, and sometimes stalls."""

    def __init__(self):
        self.now, self.work, self.rng = 1.0, 0.0, np.random.default_rng(0)

    def spend(self, work):
        load = (1 + self.work / 4000) * self.rng.lognormal(0, 0.08)
        self.now += work * load * (5 if self.rng.random() < 0.01 else 1)
        self.work += work


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    for module in _planner, _speculator:
        monkeypatch.setattr(module, "perf_counter", lambda: made.now)
    return made
