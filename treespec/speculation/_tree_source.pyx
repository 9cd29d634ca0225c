"""Sources that draft whole trees at once: heads, draft models and users' drafters."""

from libc.math cimport INFINITY, expf
from libc.stdint cimport int64_t

from treespec.capi cimport TREESPEC_ROW_LIMIT
from treespec.core._jobs cimport is_token, ts_in_range
from treespec.drafters._source cimport Growth, Source, add_guess, reserve, weigh_in
from treespec.planning._account cimport Account

import numpy as np


cdef enum:
    FIRST_CHILD, NEXT_SIBLING


cdef class TreeSource(Source):
    """Under each parent, a drafter's weight in the mean is the chance of its best guess there."""

    def __init__(self, int64_t batch, Account account, name="drafter"):
        Source.__init__(self, account, name)
        self.batch, self.links = batch, np.empty((batch, 0, 2), np.uint16)
        self.users, self.has_rows = 1, account is not None

    def serve(self, int64_t requests):
        """Says how many requests it has. With none it is skipped."""
        self.users = requests

    def propose(self, nodes, price):
        """Returns ``[B, N]`` tokens, parents and float32 log-probabilities, or None for no trees.

        `nodes` is each request's budget. A draft like the last must add `price` tokens to pay.
        """
        raise NotImplementedError

    cdef int prepare(self, int64_t nodes, double price) except -1:
        cdef const int64_t[:, :] parents
        cdef int64_t slot, row, size, width
        self.has_trees = False
        if (trees := self.propose(nodes, price)) is None:
            return 0
        self.tokens, parents, self.logprobs = trees
        width = parents.shape[1]
        if not (
            self.tokens.shape[0] == parents.shape[0] == self.logprobs.shape[0] == self.batch
            and 0 < self.tokens.shape[1] == self.logprobs.shape[1] == width <= TREESPEC_ROW_LIMIT
        ):
            raise ValueError("a source's tokens, parents and logprobs must all be [batch, N]")
        if self.links.shape[1] < width:
            self.links = np.empty((self.batch, width, 2), np.uint16)
        for slot in range(self.batch):
            size = self.links[slot, 0, FIRST_CHILD] = 0
            while (size := size + 1) < width and ts_in_range(parents[slot, size], size):
                self.links[slot, size, FIRST_CHILD] = 0
            for row in range(size - 1, 0, -1):
                if is_token(self.tokens[slot, row]):
                    self.links[slot, row, NEXT_SIBLING] = (
                        self.links[slot, parents[slot, row], FIRST_CHILD])
                    self.links[slot, parents[slot, row], FIRST_CHILD] = row
        self.has_trees = True
        return 0

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        cdef int64_t count = 0, parent = growth.nodes[growth.parent].places[self.index]
        cdef float share, best = -INFINITY
        if not self.has_trees or (growth.parent and not parent):
            return 0
        cdef int64_t row = self.links[slot, parent, FIRST_CHILD]
        while row:
            best, count = max(best, valid(self.logprobs[slot, row])), count + 1
            row = self.links[slot, row, NEXT_SIBLING]
        if not count:
            return 0
        reserve(growth, count)
        share, row = weigh_in(self, growth, expf(best)), self.links[slot, parent, FIRST_CHILD]
        while row:
            add_guess(
                self, growth, self.tokens[slot, row], share * expf(valid(self.logprobs[slot, row]))
            ).places[self.index] = row
            row = self.links[slot, row, NEXT_SIBLING]
        return 0


cdef inline float valid(float logprob) noexcept:
    """At most 0. NaN and +inf count as impossible."""
    return min(logprob, <float>0) if logprob < INFINITY else -INFINITY
