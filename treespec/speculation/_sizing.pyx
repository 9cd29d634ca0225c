"""How many rows a step has, and how the requests share them."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcpy, memset

from treespec.core._heap cimport Heap, entry, item_in, pop, push
from treespec.drafters._candidates cimport Candidates, next_chance
from treespec.drafters._source cimport Growth, Node
from treespec.planning._curve cimport CostCurve, MeasuredCurve

import numpy as np

from treespec.planning._curve import KNOTS


cdef enum:
    WIDEST = 64  # the most rows in one request's tree, unless the caller says otherwise
    # Under CUDA graphs, a step with drafts is rounded up to this many rows. Fewer would save a GPU
    # no time, and each further shape costs a capture.
    MIN_CAPTURED_ROWS = 16
    # The most nodes to draft in a step, over all requests. No device verifies more for nothing.
    MAX_STEP_NODES = 1024


MAX_TREE_WIDTH = WIDEST
# Rows may have become cheaper, which only a wider tree can show. So a step sometimes takes the
# option after the best one. These trials lose at most this share of the time.
cdef double TRIAL_SHARE = 0.005
cdef double LEAST_TRIAL_LOSS = 0.3  # in plain steps


@cython.final
cdef class Sizing:
    """Chooses for each step the size with the most expected tokens for its time."""

    def __init__(
        self, int64_t batch, CostCurve curve, *, nodes=None, widths=None, only_listed=False,
        packs=False, captured=False, closed=False,
    ):
        """`nodes` fixes each request's size, and then `curve` may be None.

        `widths` are those to consider, in rising order. A tree that falls between two of them
        gets its own width, unless `only_listed`. If the target `packs`, a request takes only its
        own rows. If steps are `captured`, each shape needs a CUDA graph, so there must be few. In
        a `closed` batch the caller waits for all requests, so the slowest matters most. In
        `lockstep`, a depth counts only if every request reaches it.
        """
        if curve is None and nodes is None:
            raise TypeError("a size that is not fixed needs a cost curve")
        self.curve, self.is_timed = curve, isinstance(curve, MeasuredCurve)
        self.widths = np.array(KNOTS[KNOTS <= WIDEST] if widths is None else widths, np.int64)
        self.packs, self.captured, self.closed = packs, captured, closed
        self.only_listed, self.batch = only_listed, batch
        self.nodes = -1 if nodes is None else nodes
        is_listed = only_listed or nodes is None
        self.max_width = self.widths[len(self.widths) - 1] if is_listed else 1 + nodes
        self.budgets, self.running, self.queue_memory = np.zeros((3, batch), np.int64)
        self.weights, self.at_depth = np.zeros(batch), np.empty((batch, WIDEST))

    cdef void start_step(self, const int64_t* remaining, int64_t room) noexcept:
        """`room` is the widest tree that the model can take."""
        cdef int64_t slot
        cdef double total = 0
        self.live, self.room = 0, min(room, self.max_width)
        for slot in range(self.batch):
            self.budgets[slot] = 0
            if remaining[slot] > 0:
                self.weights[slot] = <double>remaining[slot] * remaining[slot] if self.closed else 1
                self.running[self.live] = slot
                self.live, total = self.live + 1, total + self.weights[slot]
        for slot in range(self.live):
            self.weights[self.running[slot]] /= total
        self.shares = self.packs and not (self.lockstep or self.only_listed)

    cdef double plain_time(self) noexcept:
        """The time of the smallest step."""
        return self.curve.time(self.rows_for(self.live if self.shares else 1))

    cdef int64_t nodes_to_draft(self) noexcept:
        """How many nodes to ask a drafter for, for each request."""
        if self.nodes >= 0:
            return self.nodes
        cdef int64_t share = MAX_STEP_NODES // power_of_two(self.live)
        return min(self.max_width - 1, max(4, share, self.widths[0] - 1))

    cdef Size fill(self, Candidates candidates, bint has_drafts) except *:
        """Grows each tree to the fixed size."""
        cdef Size size = Size(0, 0, 0, 0, 0)
        cdef Growth* growth
        cdef int64_t at
        for at in range(self.live):
            growth = &candidates.growths[self.running[at]]
            while growth.size < min(1 + self.nodes, self.room) and growth.frontier.size:
                candidates.take(self.running[at])
            self.budgets[self.running[at]] = growth.size - 1
        self.fit(&size, has_drafts)
        return size

    cdef Size choose(self, Candidates candidates, double drafting) except *:
        """Grows the trees from one option to the next, for as long as a later one might be best.

        `drafting` is the time that the step's sources take.
        """
        cdef Size best = Size(0, 0, 0, 1, 1)
        cdef int64_t at, slot, later, most = self.room * (self.live if self.shares else 1)
        cdef int64_t option = self.live if self.shares else min(self.allowed_width(1), most)
        cdef double time, tokens
        cdef double worth  # of the next unit, which bounds that of all later ones
        cdef bint is_best, is_trial = False
        cdef bint is_trial_due = self.is_timed and (<MeasuredCurve>self.curve).until_trial <= 0
        for at in range(self.live):
            slot = self.running[at]
            best.doubt -= self.weights[slot] * next_chance(&candidates.growths[slot])
        self.start_choice(candidates)
        self.trial_loss = -1
        while option:
            if self.shares:
                worth = self.grow_shared(candidates, option)
            else:
                worth = self.grow_equal(candidates, option)
            time = self.curve.time(self.rows_for(self.units)) + drafting
            is_best = self.tokens * best.time > best.tokens * time
            if is_best:
                best.tokens, best.time, self.trial_loss = self.tokens, time, -1
            elif is_trial:
                self.trial_loss = time - self.tokens * best.time / best.tokens
            for at in range(self.live if is_best or is_trial else 0):
                self.budgets[self.running[at]] = candidates.growths[self.running[at]].size - 1
            is_trial = is_best and is_trial_due
            later, option = option, 0
            while worth > 0 and later < most and not option:
                later = min(self.next_option(later), most)
                time = self.curve.time(self.rows_for(later)) + drafting
                tokens = self.tokens + worth * (later - self.units)
                if is_trial or tokens * best.time > best.tokens * time:
                    option = min(self.next_option(self.units), most)
        self.fit(&best, False)
        return best

    cdef bint record(self, Size size, double seconds) except -1:
        """Learns from a timed pass, and returns whether its time could be used."""
        cdef MeasuredCurve curve = <MeasuredCurve>self.curve
        cdef double plain = self.plain_time()
        if not curve.record(size.width, size.rows, seconds):
            return False
        if self.nodes < 0 and self.trial_loss >= 0:
            curve.until_trial = max(LEAST_TRIAL_LOSS, self.trial_loss / plain) / TRIAL_SHARE
        curve.until_trial -= size.time / plain
        return True

    cdef void start_choice(self, Candidates candidates) noexcept:
        cdef int64_t at
        self.tokens, self.units = 1, self.live if self.shares else 1
        self.queue = Heap(&self.queue_memory[0], 0)
        for at in range(self.live if self.shares else 0):
            self.enqueue(candidates, self.running[at])
        if self.lockstep:
            memset(&self.at_depth[0, 0], 0, self.batch * WIDEST * sizeof(double))

    cdef void enqueue(self, Candidates candidates, int64_t slot) noexcept:
        cdef const Growth* growth = &candidates.growths[slot]
        cdef float worth = self.weights[slot] * next_chance(growth)
        cdef int32_t bits
        if growth.frontier.size and growth.size < self.room:
            memcpy(&bits, &worth, sizeof(bits))  # Positive floats rise with their bits.
            push(&self.queue, entry(INT32_MAX - bits, slot))

    cdef double grow_shared(self, Candidates candidates, int64_t rows) except -1:
        """Lets all requests' nodes compete for `rows`. Returns the worth of one more row."""
        cdef int64_t slot
        while self.units < rows and self.queue.size:
            slot = item_in(pop(&self.queue))
            self.tokens += self.weights[slot] * candidates.take(slot).chance
            self.units += 1
            self.enqueue(candidates, slot)
        if not self.queue.size:
            return 0
        slot = item_in(self.queue.entries[0])
        return self.weights[slot] * next_chance(&candidates.growths[slot])

    cdef double grow_equal(self, Candidates candidates, int64_t width) except -1:
        """Grows every tree to `width`. Returns the worth of one more row for each."""
        cdef int64_t at, slot
        cdef double worth = 0
        cdef Growth* growth
        cdef const Node* node
        for at in range(self.live):
            slot = self.running[at]
            growth = &candidates.growths[slot]
            while growth.size < width and growth.frontier.size:
                node = candidates.take(slot)
                self.tokens += self.weights[slot] * node.chance
                if self.lockstep and node.depth < WIDEST:
                    self.at_depth[slot, node.depth] += node.chance
            self.units = max(self.units, growth.size)
            worth += (1 if self.lockstep else self.weights[slot]) * next_chance(growth)
        if self.lockstep:
            self.tokens = self.tokens_in_lockstep()
        return worth

    cdef double tokens_in_lockstep(self) noexcept:
        cdef int64_t at, depth
        cdef double chance, tokens = 1
        for depth in range(1, min(self.units, <int64_t>WIDEST)):
            chance = 1
            for at in range(self.live):
                chance *= min(1.0, self.at_depth[self.running[at], depth])
            tokens += chance
        return tokens

    cdef int64_t next_option(self, int64_t units) noexcept:
        cdef int64_t at
        if self.captured:
            return power_of_two(max(units + 1, <int64_t>MIN_CAPTURED_ROWS))
        for at in range(self.widths.shape[0]):
            if self.widths[at] > units:
                return self.widths[at]
        return units + max(1, units // 32) * 8

    cdef int64_t rows_for(self, int64_t units) noexcept:
        if self.shares:
            return bucket(units, self.live) if self.captured else units
        return self.allowed_width(units) * (self.live if self.packs else self.batch)

    cdef int64_t allowed_width(self, int64_t width) noexcept:
        if self.only_listed:
            return self.next_option(width - 1)
        return bucket(width, 1) if self.captured else width

    cdef void fit(self, Size* size, bint is_fixed) noexcept:
        """Sets the smallest allowed shape that holds the budgets, and cuts any that is too wide."""
        cdef int64_t at, width = 1, rows = self.live
        for at in range(self.batch):
            width, rows = max(width, 1 + self.budgets[at]), rows + self.budgets[at]
        if self.captured and is_fixed:
            width, rows = 1 + self.nodes, power_of_two(self.live) * (1 + self.nodes)
        elif self.captured and self.packs:
            # The width depends only on the rows and the batch, to keep the graphs few. It lets one
            # request take about four times an even share of the rows.
            rows = bucket(rows, self.live)
            if width > 1:
                width = max(<int64_t>MIN_CAPTURED_ROWS, power_of_two(4 * rows // self.batch))
                width = min(width, rows)
        else:
            width = self.allowed_width(width)
        size.width = min(width, self.room)
        if self.only_listed:  # A request then takes all of its rows.
            rows = self.live * size.width
        size.rows = min(rows, self.batch * size.width) if self.packs else self.batch * size.width
        for at in range(self.batch):
            self.budgets[at] = min(self.budgets[at], size.width - 1)


cdef inline int64_t bucket(int64_t rows, int64_t plain_rows) noexcept:
    return power_of_two(max(rows, <int64_t>MIN_CAPTURED_ROWS) if rows > plain_rows else rows)


cdef inline int64_t power_of_two(int64_t number) noexcept:
    cdef int64_t power = 1
    while power < number:
        power *= 2
    return power
