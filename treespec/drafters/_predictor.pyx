"""Predicts the next token's distribution from the candidates that lookup and recycling find.

The predictor is a multinomial logistic regression. Each candidate has a few categorical features,
called traits, and its score is the sum of their weights. Every emitted token gives one gradient
step, so the weights adapt to the target model.
"""

cimport cython
from libc.math cimport logf
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from treespec.drafters._context cimport Context, extend
from treespec.drafters._softmax cimport softmax
from treespec.drafters._suffixes cimport ORDERS, find_suffixes, prefetch_suffixes, skipping_key
from treespec.drafters._recycling cimport RECYCLED_LENGTHS, prefetch_recycled, recycling_key
from treespec.drafters._table cimport FOLLOWERS, Slot, Table, find

import numpy as np

from treespec.drafters._prior import WEIGHTS


cdef extern from *:
    int count_bits "__builtin_popcount"(unsigned int)
    int leading_zeros "__builtin_clz"(unsigned int)


cdef enum:
    PRIMED_LENGTHS = 4  # A primed table's contexts are the last one to four tokens.
    LEVELS = 18         # Its probabilities fall into this many bins, each 0.5 wide in log-odds.


cdef float LOWEST_LOG_ODDS = -5.5  # where the first of those bins starts


# The offset of each trait's weights. The brackets give the axes by which they are indexed.
# "Order" is that of the candidate's longest suffix, and "highest order" that of the longest suffix
# that matched at all. The OTHER_ traits belong to `Forecast.other`. Weight 0 is always 0, and
# stands for a trait that a candidate lacks.
# Stored tables hold these weights, so a change here needs a new version of their format.
cdef enum:
    MATCH = 1                                  # [order][distance to highest order][recency]
    SHARE = MATCH + ORDERS * 3 * 2             # [order][count][share of the slot's total count]
    ORIGIN = SHARE + 4 * 3 * 3                 # [order][prompt, output or another request]
    SKIPPED = ORIGIN + 4 * 3                   # [highest order][whether it is the only follower]
    RECYCLED = SKIPPED + 4 * 2                 # [length][from an accepted row][probability]
    OTHER_MATCH = RECYCLED + RECYCLED_LENGTHS * 2 * 7  # [highest order]
    OTHER_COPYING = OTHER_MATCH + ORDERS + 1   # [highest order][recent tokens that were copied]
    OTHER_RECYCLED = OTHER_COPYING + 4 * 5     # [longest recycled context][highest order]
    OTHER_SOURCES = OTHER_RECYCLED + 4 * 4     # [lookup][recycling]
    PRIMED = OTHER_SOURCES + 4                 # [longest primed context][level]
    OTHER_PRIMED = PRIMED + PRIMED_LENGTHS * LEVELS  # [longest primed context][highest order]
    WEIGHT_COUNT = OTHER_PRIMED + PRIMED_LENGTHS * 4


cdef object initial_weights():
    """The weights of `_prior.py`, followed by the weights for a primed table.

    Until they are fitted, the latter rise linearly with the log-odds that the table states.
    """
    weights = np.zeros(WEIGHT_COUNT, np.float32)
    # Resizing lets `bench.fit_prior` run after the traits have changed, to replace `WEIGHTS`.
    weights[:PRIMED] = np.resize(WEIGHTS, PRIMED)
    log_odds = LOWEST_LOG_ODDS + (np.arange(LEVELS) + 0.5) / 2
    weights[PRIMED:OTHER_PRIMED] = np.tile(0.7 * log_odds + 1.5, PRIMED_LENGTHS)
    return weights


cdef object INITIAL_WEIGHTS = initial_weights()


@cython.final
cdef class Predictor:
    def __cinit__(self, bint lookup, bint recycling, int64_t max_bytes):
        self.lookup, self.recycling, self.table = lookup, recycling, Table(max_bytes)
        self.weights = INITIAL_WEIGHTS.copy()
        self.learning_rate = 0.02

    cdef void predict(self, const Context* context, uint32_t request, Forecast* out) noexcept:
        cdef const Slot* slots[ORDERS + 1]
        cdef int order, length, highest = 0, longest = 0, primed = 0
        prefetch_suffixes(self.table, context, 4)  # Longer suffixes seldom match.
        prefetch_recycled(self.table, context)
        if self.primed is not None:
            prefetch_recycled(self.primed, context)
        out.size = 0
        memset(out.places, 0, HASHED)
        if self.lookup:
            highest = find_suffixes(self.table, self.primed, context, slots)
            for order in reversed(range(1, highest + 1)):
                add_followers(out, slots[order], order, highest, request)
            if context.length >= 4:
                add_skipping(out, find(self.table, skipping_key(context)), highest)
        for length in reversed(range(self.recycling * min(context.length, RECYCLED_LENGTHS))):
            if add_recycled(out, find(self.table, recycling_key(context, length + 1)), length):
                longest = max(longest, length + 1)
        if self.primed is not None:
            primed = add_primed(out, self.primed, context)

        clear(&out.other, 0)
        out.other.traits[0] = OTHER_MATCH + highest
        out.other.traits[1] = (
            OTHER_COPYING + min(highest, 3) * 5 + count_bits(context.copied & 0x1FF) // 2)
        out.other.traits[2] = OTHER_RECYCLED + longest * 4 + min(highest, 3)
        out.other.traits[3] = OTHER_SOURCES + 2 * self.lookup + self.recycling
        if primed:
            out.other.traits[4] = OTHER_PRIMED + (primed - 1) * 4 + min(highest, 3)
        set_chances(out, &self.weights[0])

    cdef bint learn(self, const Context* context, uint32_t request, uint32_t token) noexcept:
        """Takes a gradient step on the emitted `token`, and returns whether it counts as copied."""
        cdef Forecast forecast
        cdef Candidate* candidate
        cdef Candidate* emitted = &forecast.other
        cdef int index, trait
        self.predict(context, request, &forecast)
        for index in range(forecast.size + 1):
            candidate = &forecast.candidates[index] if index < forecast.size else &forecast.other
            if index < forecast.size and candidate.token == token:
                emitted = candidate
            for trait in range(TRAITS):
                self.weights[candidate.traits[trait]] += self.learning_rate * (
                    (candidate == emitted) - candidate.chance)
        self.weights[0] = 0
        return is_copied(emitted)


def context_keys(const int[:] tokens not None):
    """``[T, PRIMED_LENGTHS]``: the primed-table key of each context that ends at each token.

    The key is 0 where the text is still shorter than the context.
    """
    cdef Context context
    cdef int64_t at
    cdef int length
    keys = np.zeros((len(tokens), PRIMED_LENGTHS), np.uint64)
    cdef uint64_t[:, ::1] out = keys
    context.length = context.copied = 0
    for at in range(len(tokens)):
        extend(&context, tokens[at], False)
        for length in range(min(context.length, PRIMED_LENGTHS)):
            out[at, length] = recycling_key(&context, length + 1)
    return keys


cdef inline void clear(Candidate* candidate, uint32_t token) noexcept:
    cdef int trait
    candidate.token, candidate.order = token, 0
    for trait in range(TRAITS):
        candidate.traits[trait] = 0


cdef inline Candidate* candidate_for(Forecast* forecast, uint32_t token) noexcept:
    """Finds or adds the candidate for `token`.

    If the forecast is full, this returns `other` as scratch space, which `predict` later clears.
    """
    cdef uint8_t at = token * <uint32_t>0x9E3779B1 >> 24
    while forecast.places[at]:
        if forecast.candidates[forecast.places[at] - 1].token == token:
            return &forecast.candidates[forecast.places[at] - 1]
        at += 1
    if forecast.size == MAX_CANDIDATES:
        clear(&forecast.other, token)
        return &forecast.other
    forecast.size += 1
    forecast.places[at] = forecast.size
    clear(&forecast.candidates[forecast.size - 1], token)
    return &forecast.candidates[forecast.size - 1]


cdef void add_followers(
    Forecast* forecast, const Slot* slot, int order, int highest, uint32_t request
) noexcept:
    cdef Candidate* candidate
    cdef int at, count, share, origin, total = 0, group = min(order, 4) - 1
    for at in range(slot.size):
        total += slot.amounts[at]
    for at in range(slot.size):
        candidate, count = candidate_for(forecast, slot.tokens[at]), slot.amounts[at]
        if candidate.order:
            continue
        share = (count < total) + (3 * count < total)
        origin = slot.generated >> at & 1 if slot.request == request else 2
        candidate.order = order
        candidate.traits[0] = MATCH + ((order - 1) * 3 + min(highest - order, 2)) * 2 + (at > 0)
        candidate.traits[1] = SHARE + (group * 3 + min(count, 3) - 1) * 3 + share
        candidate.traits[2] = ORIGIN + group * 3 + origin


cdef void add_skipping(Forecast* forecast, const Slot* slot, int highest) noexcept:
    cdef int at
    for at in range(min(slot.size, 2) if slot else 0):
        candidate_for(forecast, slot.tokens[at]).traits[3] = (
            SKIPPED + min(highest, 3) * 2 + (slot.size == 1))


cdef bint add_recycled(Forecast* forecast, const Slot* slot, int length) noexcept:
    """Adds the tokens of a context of ``length + 1`` tokens. Returns whether `slot` exists."""
    cdef int at, level
    for at in range(slot.size if slot else 0):
        # Level 0 starts at a probability of 7/8, level 1 at 1/2, level 2 at 1/4, and so on.
        level = leading_zeros(slot.amounts[at] | 1) - 15 - (slot.amounts[at] >= 57344)
        if level < 7:
            candidate_for(forecast, slot.tokens[at]).traits[4 + length] = (
                RECYCLED + (length * 2 + slot.generated) * 7 + level)
    return slot != NULL


cdef int add_primed(Forecast* forecast, Table table, const Context* context) noexcept:
    """Adds the primed table's candidates, and returns the length of the longest context found.

    The contexts' distributions are interpolated from the shortest to the longest. The more often a
    context was seen, the more weight it gets against the shorter ones.
    """
    cdef uint32_t tokens[PRIMED_LENGTHS * FOLLOWERS]
    cdef float chances[PRIMED_LENGTHS * FOLLOWERS]
    cdef const Slot* slot
    cdef float share, level
    cdef int at, place, size = 0, length = 0
    while length < min(context.length, PRIMED_LENGTHS):
        slot = find(table, recycling_key(context, length + 1))
        if slot == NULL:
            break
        share = slot.visits / (slot.visits + (1.5 if length else 0.5))
        for place in range(size):
            chances[place] *= 1 - share
        for at in range(slot.size):
            place = 0
            while place < size and tokens[place] != slot.tokens[at]:
                place += 1
            if place == size:
                tokens[place], chances[place], size = slot.tokens[at], 0, size + 1
            chances[place] += share * slot.amounts[at] / 65535
        length += 1
    for place in range(size):
        level = 2 * (logf(chances[place] / max(1e-3, 1 - chances[place])) - LOWEST_LOG_ODDS)
        if level >= 0:
            candidate_for(forecast, tokens[place]).traits[7] = (
                PRIMED + (length - 1) * LEVELS + min(<int>level, LEVELS - 1))
    return length


cdef inline float score_of(const Candidate* candidate, const float* weights) noexcept:
    cdef float score = 0
    cdef int trait
    for trait in range(TRAITS):
        score += weights[candidate.traits[trait]]
    return score


cdef void set_chances(Forecast* forecast, const float* weights) noexcept:
    cdef float scores[MAX_CANDIDATES + 4]
    cdef int index
    for index in range(forecast.size):
        scores[index] = score_of(&forecast.candidates[index], weights)
    scores[forecast.size] = score_of(&forecast.other, weights)
    softmax(scores, forecast.size + 1)
    for index in range(forecast.size):
        forecast.candidates[index].chance = scores[index]
    forecast.other.chance = scores[forecast.size]
