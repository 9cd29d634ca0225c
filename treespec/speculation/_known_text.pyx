"""Guesses from what is already known of an answer: its prediction, its grammar, or its padding.

They take their share of the chance first, and the drafters' guesses share what is left over.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t

from treespec.core._accepted cimport EMITTED
from treespec.drafters._source cimport Growth, Node, Source, Step, add_guess, make_way, reserve
from treespec.planning._account cimport Account

import numpy as np


cdef enum:
    SURE_MATCH = 6  # in tokens. Among sure matches, the nearest one wins.


# Under a grammar each row needs a mask, and all requests wait while the host computes it. So a less
# likely path gets no row.
cdef float LEAST_PATH_CHANCE = 0.15


@cython.final
cdef class Prediction:
    """A predicted output, and the answer's current place in it."""

    def __cinit__(self, tokens):
        self.tokens = np.array(tokens, np.uint32)
        self.matched = np.zeros(len(tokens) + 1, np.int32)
        self.matched[0] = SURE_MATCH  # The answer and the prediction start together.

    cdef void follow(self, const int64_t* tokens, int64_t count) noexcept:
        """Moves to the place that best matches the answer, which has grown by `tokens`.

        The longest match wins, where all sure matches count as equally long. A tie goes to the
        match nearest to the last sure one. This finds the place again after an insertion, a
        deletion or a change.
        """
        cdef int32_t* matched = &self.matched[0]
        cdef int32_t longest = 0
        cdef int64_t at, index, distance, nearest = INT64_MAX, size = self.tokens.shape[0]
        cdef uint32_t token
        for index in range(count):
            token = tokens[index]
            for at in range(size, 0, -1):
                matched[at] = (matched[at - 1] + 1) * (self.tokens[at - 1] == token)
            matched[0] = 0
            if self.last_sure < size and matched[self.last_sure + 1] > SURE_MATCH:
                self.last_sure += 1
        for at in range(size + 1):
            longest = max(longest, min(matched[at], <int32_t>SURE_MATCH))
        for at in range(size + 1):
            # Edits seldom move backwards, so a distance in that direction counts four times.
            distance = max(at - self.last_sure, 4 * (self.last_sure - at))
            if matched[at] >= longest and distance < nearest:
                self.at, nearest = at, distance
        if longest == SURE_MATCH:
            self.last_sure = self.at


cdef class KnownText(Source):
    def __init__(self, int64_t batch, Account account, name):
        Source.__init__(self, account, name)
        self.texts = [None] * batch

    cdef int start(self, int64_t slot, text) except -1:
        self.users += <int>(text is not None) - <int>(self.texts[slot] is not None)
        self.texts[slot] = text
        return 0

    cpdef remove(self, int64_t slot):
        self.start(slot, None)


@cython.final
cdef class Predictions(KnownText):
    """Each text is a `Prediction`. Its next token's chance rises with the length of the match."""

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        cdef Prediction prediction = <Prediction>self.texts[slot]
        cdef int64_t depth = growth.nodes[growth.parent].depth
        if prediction is None or prediction.at + depth >= prediction.tokens.shape[0]:
            return 0
        if growth.parent and not growth.nodes[growth.parent].places[self.index]:
            return 0
        cdef float matched = prediction.matched[prediction.at] + depth
        cdef float chance = (matched + 0.3) / (matched + 1.3)
        reserve(growth, 1)
        make_way(self, growth, chance)
        cdef Node* node = add_guess(self, growth, prediction.tokens[prediction.at + depth], chance)
        node.places[self.index] = 1
        return 0

    cpdef learn(self, Step step):
        cdef int64_t slot
        for slot in range(min(len(self.texts), step.accepted.requests)):
            if self.texts[slot] is not None and step.count_of[slot] > 0:
                (<Prediction>self.texts[slot]).follow(
                    &step.accepted.planes[EMITTED, slot, 0], step.count_of[slot])


@cython.final
cdef class Grammars(KnownText):
    """Each text is a grammar, the list that holds its answer so far, and a state for each node.

    A token that the grammar forbids gets no row, and one that it forces is certain.
    """

    def __init__(self, int64_t batch, Account account):
        KnownText.__init__(self, batch, account, "grammar")
        self.is_strict = True

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        if self.texts[slot] is None:
            return 0
        cdef Node node = growth.nodes[growth.parent]
        grammar, answer, states = self.texts[slot]
        if growth.parent:
            state = states[node.parent].after(node.token)
        else:
            states.clear()
            state = grammar.state_after(answer)
        states[growth.parent] = state
        is_forced = len(state.few_tokens) == 1
        cdef dict guesses = {state.few_tokens[0]: 1} if is_forced else grammar.guesses(state)
        if guesses:
            reserve(growth, len(guesses))
            make_way(self, growth, min(1, sum(guesses.values())))
        for token, chance in guesses.items():
            add_guess(self, growth, token, chance)
        return 0

    cdef int rule_out(self, int64_t slot, Growth* growth) except -1:
        cdef Node* child
        cdef int64_t at
        if self.texts[slot] is None:
            return 0
        state = self.texts[slot][2][growth.parent]
        is_forced = len(state.few_tokens) == 1
        for at in range(growth.first, growth.count):
            child = &growth.nodes[at]
            if is_forced:
                child.stated, child.calibration = 1, NULL
            if (
                growth.nodes[growth.parent].chance * child.stated < LEAST_PATH_CHANCE
                or not state.allows(child.token)
            ):
                child.stated = -1
        return 0


@cython.final
cdef class Padding(KnownText):
    """Each text is the token that a finished request emits until its group has ended.

    A chain of it is always accepted, so that the request does not hold the others back.
    """

    cdef int guess(self, int64_t slot, Growth* growth) except -1:
        if self.texts[slot] is not None:
            reserve(growth, 1)
            growth.count = growth.earlier = growth.first
            add_guess(self, growth, self.texts[slot], 1)
        return 0
