"""A drafter of chains whose tokens are right with a known chance, and a loop that verifies them."""

import numpy as np

from treespec import Speculator
from treespec.drafters import Draft


class Chains:
    """Its tokens are all 1. It `states` a chance for them, and a draft takes `time`."""

    def __init__(self, states, clock=None, time=0.0):
        self.states, self.clock, self.time, self.drafts = states, clock, time, 0

    def start(self, prompt):
        return self

    def propose(self, nodes):
        self.drafts += 1
        if self.time:
            self.clock.spend(self.time)
        return Draft([1] * (1 + nodes), [0, *range(nodes)], [np.log(self.states)] * (1 + nodes))

    def update(self, tree, accepted, logits):
        pass


def running(drafter, **options):
    spec = Speculator(drafter=drafter, **options)
    spec.add([0])
    return spec


def decode(spec, clock, cost, truth, steps):
    """Returns the expected speed-up of the steps that were taken, and their widths."""
    began, widths, tokens = clock.work, [], 0.0
    for _ in range(steps):
        tree = spec.propose().tree
        size = int(tree.sizes[0])
        clock.spend(cost(tree.width))
        spec.update([([1] * (clock.rng.geometric(1 - truth) - 1) + [0])[:size]])
        widths.append(tree.width)
        tokens += (1 - truth**size) / (1 - truth)
    return tokens / (clock.work - began), widths
