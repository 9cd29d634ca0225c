"""The rule that decides whether a source drafts, from what its drafts have gained and cost.

A source can only add tokens where the sources before it are wrong. So its gain is estimated for
each unit of their doubt, and it drafts if this step's doubt promises more than a draft costs.
Otherwise it saves up an allowance, and drafts on trial when that covers what it expects to lose.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

cdef double ALLOWANCE = 0.01  # the share of the time that a source may waste
cdef double RESERVED = 0.05   # the share of its profits that it saves too
cdef double KEPT = 1 - 1.0 / 32  # of the evidence, at each step
cdef int WARM_UPS = 3  # A source's first drafts may take far longer than a pass, as they compile.
cdef double LEAST_DOUBT = 0.01
cdef double MOST_DEBT = 8  # in plain steps, so that one stall cannot silence a source for good


@cython.final
cdef class Account:
    """What is known of a source: how far its chances can be trusted, and whether it pays."""

    def __reduce__(self):
        """A copy starts afresh, since it may be for another model or machine."""
        return Account, ()

    def clear(self):
        memset(self.calibrations, 0, sizeof(self.calibrations))
        memset(self.balances, 0, sizeof(self.balances))
        self.last_cost = 0

    cdef Balance* balance(self, int64_t requests) noexcept:
        cdef int index = 0
        while index < BATCH_CLASSES - 1 and requests >> (index + 1):
            index += 1
        return &self.balances[index]

    cdef bint is_due(self, Baseline baseline) noexcept:
        cdef Balance* balance = self.balance(baseline.requests)
        if balance.drafts <= WARM_UPS and balance.cost > MOST_DEBT:
            return True
        cdef double loss = expected_loss(balance, baseline)
        if loss < 0 or balance.cost <= ALLOWANCE:
            return True
        # A trial shows little where there is no doubt, so such a step leaves the reserve alone.
        return balance.saved >= max(loss, (1 - baseline.doubt) * reserve(balance))

    cdef double price(self, Baseline baseline) noexcept:
        """The tokens that a draft like the last must add to pay, if the baseline is wrong."""
        cdef Balance* balance = self.balance(baseline.requests)
        return self.last_cost * rate_with(balance, baseline) / max(baseline.doubt, LEAST_DOUBT)

    cdef void pass_time(self, int64_t requests, double time) noexcept:
        cdef Balance* balance = self.balance(requests)
        balance.gains *= KEPT
        balance.doubts = max(KEPT * balance.doubts, 1e-9)
        balance.saved += ALLOWANCE * time

    cdef void book(
        self, Baseline baseline, double tokens, double time, double cost, double usual
    ) noexcept:
        """Books a draft that took `cost`, and whose tree gave `tokens` in `time`.

        A draft is slow if it warms up, catches up or is interrupted. So the estimates use its
        `usual` cost, or if that is 0, no more than the draft before it took.
        """
        cdef Balance* balance = self.balance(baseline.requests)
        cdef double gain = tokens - baseline.rate * time
        cdef bint is_trial = expected_loss(balance, baseline) >= 0
        usual = usual or min(cost, self.last_cost)
        balance.gains += gain
        balance.doubts += max(baseline.doubt, LEAST_DOUBT)
        if balance.cost > MOST_DEBT and cost < balance.cost / 8:
            balance.cost, balance.saved, balance.tokens, balance.time = cost, 0, 0, 0
        elif balance.drafts:
            balance.cost += (usual - balance.cost) / min(balance.drafts, 8)
            balance.gains += reserve(balance) * baseline.rate * (balance.drafts == 1)
            balance.tokens = KEPT * balance.tokens + tokens
            balance.time = KEPT * balance.time + time + usual
            if is_trial:
                balance.saved += min(0, max(0, gain) / baseline.rate - cost)
            else:  # A reserve carries a source that usually pays through a run of bad luck.
                balance.saved += RESERVED * (gain / baseline.rate - balance.cost)
            balance.saved = min(balance.saved, max(balance.cost, reserve(balance)))
            balance.saved = max(balance.saved, -MOST_DEBT)
        self.last_cost = cost
        balance.drafts += 1


cdef double expected_loss(const Balance* balance, Baseline baseline) noexcept:
    """The time that a draft will waste, which is below 0 if it pays."""
    cdef double gain = baseline.doubt * balance.gains / max(balance.doubts, 1e-9)
    return balance.cost - max(0, gain) / baseline.rate


cdef double reserve(const Balance* balance) noexcept:
    """The time that a source may lose through bad luck: a few drafts, or a few plain steps."""
    return 3 * min(balance.cost, 1)
