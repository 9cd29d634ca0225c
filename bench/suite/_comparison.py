"""A call of ours beside a baseline that does the same job."""

import math
import timeit
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np

import treespec

from ._versions import version_of

try:
    import torch
except ImportError:
    torch = None


def tensor(values):
    """A torch tensor, as an engine would pass, or a NumPy array where torch is not installed."""
    return torch.from_numpy(np.asarray(values)) if torch else np.asarray(values)


def need(is_present, what):
    if not is_present:
        raise NotImplementedError(f"needs {what}")  # asv skips a case whose `setup` raises this.


def samples(seconds):
    """A result with every round's time, from which asv tells a change from noise."""
    return {"samples": np.ravel(seconds).tolist(), "number": 1}


class _Benchmark:
    @property
    def version(self):
        return version_of(type(self).__name__)


class _Comparison(_Benchmark):
    """Times the statement `ours` against the statement `baseline`, which `against` describes.

    Both are strings that use the names that `prepare` returns, so that no wrapper function adds to
    a time of nanoseconds. The target is either `at_least`, a lower bound on baseline / ours, or
    `at_most`, an upper bound on ours / baseline.
    """

    ours = baseline = before_baseline = "pass"
    against = ""
    at_least = at_most = None
    params = ([None],)
    param_names = ("case",)
    needs_gpu = baseline_needs_torch = False
    clock, summary = staticmethod(timeit.default_timer), staticmethod(np.min)

    def prepare(self, *case):
        raise NotImplementedError

    def setup(self, *case):
        self.undo = ExitStack()  # asv calls `teardown` even for a case that it skips.
        if self.needs_gpu:
            need(torch and torch.cuda.is_available() and find_spec("cupy"), "a GPU and CuPy")
        if torch:
            torch.set_num_threads(1)
        self.rng = np.random.default_rng(0)
        try:
            names = {"np": np, "torch": torch, **vars(treespec), **self.prepare(*case)}
            self.timers = [
                timeit.Timer(self.ours, timer=self.clock, globals=names),
                timeit.Timer(self.baseline, self.before_baseline, self.clock, names),
            ]
            self.timers[0].timeit(1)
        # An older commit lacks some names. A test checks that this commit skips no case so.
        except (AttributeError, ImportError, NameError) as error:
            raise NotImplementedError(f"needs a newer commit: {error}") from error

    def teardown(self, *case):
        self.undo.close()

    @property
    def has_baseline(self):
        return bool(torch) or not self.baseline_needs_torch

    def times(self, sides):
        """The seconds of each side, in each of some rounds that alternate between them."""
        timers = [self.timers[side] for side in sides]
        for timer in timers:
            timer.timeit(2)
        counts = [max(1, int(0.02 / (timer.timeit(5) / 5))) for timer in timers]
        return [
            [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
            for _ in range(9)
        ]

    def seconds(self, sides=(0, 1)):
        return self.summary(self.times(sides), 0).tolist()

    def track_treespec(self, *case):
        return samples(self.times([0]))

    def track_baseline(self, *case):
        return samples(self.times([1])) if self.has_baseline else math.nan

    track_treespec.unit = track_baseline.unit = "seconds"
    track_treespec.rounds = track_baseline.rounds = 2  # `asv continuous` interleaves the commits.
