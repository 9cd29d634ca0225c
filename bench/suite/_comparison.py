"""A call of ours beside a baseline that does the same job."""

import timeit

import numpy as np
import torch

import treespec


class _Comparison:
    """Times the statement `ours` against the statement `baseline`, which `against` describes.

    Both are strings that use the names that `prepare` returns, so that no wrapper function adds to
    a time of nanoseconds. The target is either `at_least`, a lower bound on baseline / ours, or
    `at_most`, an upper bound on ours / baseline.
    """

    ours = baseline = against = ""
    at_least = at_most = None
    params = ([None],)
    param_names = ("case",)
    needs_gpu = False
    clock = staticmethod(timeit.default_timer)

    def prepare(self, *case):
        raise NotImplementedError

    def setup(self, *case):
        if self.needs_gpu and not torch.cuda.is_available():
            raise NotImplementedError("needs a GPU")  # asv skips a benchmark on this error.
        torch.set_num_threads(1)
        self.rng = np.random.default_rng(0)
        names = {"np": np, "torch": torch, **vars(treespec), **self.prepare(*case)}
        self.timers = [
            timeit.Timer(each, timer=self.clock, globals=names)
            for each in (self.ours, self.baseline)
        ]

    def teardown(self, *case):
        pass

    def seconds(self, sides=(0, 1), rounds=9):
        """The best time of each side, from rounds that alternate between them."""
        timers = [self.timers[side] for side in sides]
        for timer in timers:
            timer.timeit(2)
        counts = [max(1, int(0.02 / (timer.timeit(5) / 5))) for timer in timers]
        times = [
            [timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)]
            for _ in range(rounds)
        ]
        return np.min(times, 0).tolist()

    def track_treespec(self, *case):
        return self.seconds([0])[0]

    def track_baseline(self, *case):
        return self.seconds([1])[0]

    track_treespec.unit = track_baseline.unit = "seconds"
