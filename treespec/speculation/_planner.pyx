"""A step's plan: which sources draft for it, and the trees that it verifies."""

cimport cython
from libc.stdint cimport int64_t

from treespec.core._accepted cimport EMITTED
from treespec.drafters._candidates cimport Candidates
from treespec.drafters._lookup cimport Lookups
from treespec.drafters._source cimport MAX_SOURCES, Source, Step
from treespec.planning._account cimport Balance, Baseline, rate_with
from treespec.planning._curve cimport MeasuredCurve
from treespec.speculation._refiner cimport Refiner

from time import perf_counter

# A draft is credited with the tokens that its tree promised, which vary little, and with this much
# of the surprise. That keeps a source honest while its calibration is still wrong.
cdef double SURPRISE = 0.5
cdef double FIRST_PASS_COST = 0.35  # a `Refiner`'s, in plain steps, until it is measured
cdef double LEAST_GAIN = 0.3  # the tokens that its pass must promise, whatever it costs


@cython.final
cdef class Planner:
    def __cinit__(self, int64_t batch, Lookups lookups, list drafters, list known, Source padding):
        """`drafters` draft if it pays, each judged against those before it. `known` always do."""
        self.lookups, self.drafters, self.known = lookups, [lookups, *drafters], [*known, padding]
        # A later source's guesses overrule an earlier one's.
        last = [each for each in drafters if isinstance(each, Refiner)]
        first = [each for each in self.drafters if each not in last]
        self.candidates = Candidates(batch, [*first, *known, *last, padding])

    cdef int plan(self, const int64_t* roots, const int64_t* depths, bint may_draft) except -1:
        """Sets `size`, and grows the candidates to it. `depths` has each slot's greatest depth."""
        cdef Sizing sizing = self.sizing
        cdef Source source
        cdef bint is_ruled = sizing.nodes < 0, has_known = False, is_grown = False
        cdef double drafting = 0  # the time of the sources so far
        self.roots, self.depths = roots, depths
        may_draft &= sizing.live > 0 and sizing.room > 1 and sizing.nodes != 0
        if is_ruled and sizing.is_timed and (<MeasuredCurve>sizing.curve).needs_baseline:
            may_draft &= sizing.allowed_width(1) > 1
        self.plain = sizing.plain_time() if is_ruled else 0
        for source in self.known:
            source.is_active = may_draft and source.users > 0
            has_known |= source.is_active
        for source in self.drafters:
            source.is_active = self.drafts[source.index].is_open = False
        for source in self.drafters:
            if not (may_draft and source.users):
                continue
            if isinstance(source, Refiner):
                if not is_grown:
                    self.grow(drafting, may_draft)
                self.refine(source, drafting)
                is_grown = True
                continue
            # The lookup works while the trees grow, so its time cannot be told from known text's.
            if not is_ruled or source.account is None or (has_known and source is self.lookups):
                source.prepare(sizing.nodes_to_draft(), 0)
                source.is_active, is_grown = True, False
                continue
            if not is_grown:
                self.grow(drafting, may_draft)
            self.consult(source, drafting)
            is_grown = True
            if source.is_active:
                drafting += self.plain * source.account.balance(sizing.live).cost
        self.lookups.is_resting = may_draft and not self.lookups.is_active
        return 0 if is_grown else self.grow(drafting, may_draft)

    cdef int consult(self, Source source, double drafting) except -1:
        """Grows the trees again with the source's guesses, if its account says that they pay."""
        cdef Draft* draft = &self.drafts[source.index]
        cdef bint is_timed = self.sizing.is_timed
        draft.baseline = Baseline(
            self.sizing.live, self.size.tokens * self.plain / self.size.time, self.size.doubt)
        if not source.account.is_due(draft.baseline):
            return 0
        cdef double began = perf_counter() if is_timed else 0
        source.prepare(self.sizing.nodes_to_draft(), source.account.price(draft.baseline))
        source.is_active = True
        if source is not self.lookups:
            draft.spent = perf_counter() - began if is_timed else source.last_cost()
        cdef double own = self.plain * source.account.balance(self.sizing.live).cost
        cdef double without = self.size.tokens
        self.grow(drafting + own, True)
        draft.added = self.size.tokens - without
        if source is self.lookups:
            draft.spent = perf_counter() - began if is_timed else 0
        draft.is_open, draft.tokens, draft.time = True, self.size.tokens, self.size.time - own
        return 0

    cdef int refine(self, Refiner refiner, double drafting) except -1:
        """As `consult`. Each pass must promise more tokens than the loop gets in its time."""
        cdef Sizing sizing = self.sizing
        cdef Draft* draft = &self.drafts[refiner.index]
        cdef Balance* balance = refiner.account.balance(sizing.live)
        cdef double began, without = self.size.tokens, least_gain = LEAST_GAIN, passes = 0
        cdef double each = self.plain * (balance.pass_cost or FIRST_PASS_COST), row, measured
        if sizing.nodes < 0:
            # Its doubt is 1, since it gains wherever the others' guesses end.
            draft.baseline = Baseline(sizing.live, without * self.plain / self.size.time, 1)
            if not (refiner.is_forced or refiner.account.is_due(draft.baseline)):
                return 0
            # Its tokens need rows too. Few of its steps are plain, so their time is least known.
            row = (sizing.curve.time(8 * sizing.live) - sizing.curve.time(2 * sizing.live)) / 6
            least_gain = rate_with(balance, draft.baseline) * (each + max(0, row)) / self.plain
        began = perf_counter() if sizing.is_timed else 0
        refiner.prepare(0, 0)
        # The account has judged that a draft pays, so the first pass only needs something to gain.
        while refiner.refine(self.candidates, sizing, least_gain if passes else LEAST_GAIN):
            refiner.is_active, passes = True, passes + 1
            self.grow(drafting + passes * each, True)
        if not passes or sizing.nodes >= 0:
            return 0
        draft.is_open, draft.tokens = True, self.size.tokens
        draft.time, draft.added = self.size.time - passes * each, self.size.tokens - without
        draft.spent = perf_counter() - began if sizing.is_timed else passes * each
        if refiner.is_steady:
            measured = draft.spent / passes
            if balance.pass_cost:  # A stall counts for little, and is forgotten once it is over.
                each = min(each + (min(measured, 1.5 * each) - each) / 4, 1.1 * measured)
            else:
                each = min(measured, self.plain)
            balance.pass_cost = each / self.plain
        draft.usual = passes * each
        return 0

    cdef int grow(self, double drafting, bint may_draft) except -1:
        cdef int64_t slot
        for slot in range(self.candidates.batch):
            self.candidates.begin(slot, self.roots[slot], self.depths[slot])
        if self.sizing.nodes < 0 and self.sizing.live:
            self.size = self.sizing.choose(self.candidates, drafting)
        else:
            self.size = self.sizing.fill(self.candidates, may_draft)
        return 0

    cdef int learn(self, Step step) except -1:
        cdef Source source
        cdef int64_t slot
        cdef Draft* draft = &self.drafts[self.lookups.index]
        cdef bint is_timed = draft.is_open and self.sizing.is_timed
        cdef double began = perf_counter() if is_timed else 0
        self.lookups.learn(step)
        if is_timed:  # Others learn even while they rest, so resting would not save that time.
            draft.spent += perf_counter() - began
        for source in self.candidates.sources:
            if source.users and source is not self.lookups:
                source.learn(step)
        self.delivered = 0
        for slot in range(self.candidates.batch):
            if step.count_of[slot] > 0:
                self.delivered += self.sizing.weights[slot] * step.count_of[slot]
                self.candidates.calibrate(
                    slot, &step.accepted.planes[EMITTED, slot, 0], step.count_of[slot])
        return 0

    cdef bint settle(self, double seconds, agree) except -1:
        """Learns from the step's times, and returns whether its pass counted for the curve.

        `seconds` is below 0 if the pass was not typical. `agree`, unless it is None, returns the
        maximum of each of its arguments over the ranks that must build the same trees.
        """
        cdef Sizing sizing = self.sizing
        cdef Source source
        cdef Draft* draft
        cdef bint is_first, is_counted = False
        cdef double unit = self.plain  # of the times that were spent
        # The surprise is shared among the tokens that the sources promised.
        cdef double surprise = (self.delivered - self.size.tokens) / max(0.1, self.size.tokens - 1)
        cdef int index
        if sizing.is_timed and sizing.live:
            if agree is not None:
                agreed = agree(seconds, *[self.drafts[index].spent for index in range(MAX_SOURCES)])
                seconds = agreed[0]
                for index in range(MAX_SOURCES):
                    self.drafts[index].spent = agreed[1 + index]
            is_first = not (<MeasuredCurve>sizing.curve).passes
            is_counted = seconds >= 0 and sizing.record(self.size, seconds)
            if is_first:  # The plan's times were not yet in seconds.
                unit = sizing.plain_time() * is_counted
        if sizing.nodes >= 0 or not (sizing.live and unit):
            return is_counted
        for source in self.drafters:
            if source.account is None or not source.users:
                continue
            source.account.pass_time(sizing.live, self.size.time / self.plain)
            draft = &self.drafts[source.index]
            if draft.is_open and source.is_steady:
                source.account.book(
                    draft.baseline, draft.tokens + SURPRISE * surprise * max(0, draft.added),
                    draft.time / self.plain, draft.spent / unit, draft.usual / unit)
        return is_counted
