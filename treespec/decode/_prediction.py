"""A text that the answer is expected to be like, and the answer's place in it."""

from typing import NamedTuple

import numpy as np

SURE_MATCH = 6  # tokens. Among matches of this length or more, the nearest wins.


class Place(NamedTuple):
    at: int  # the index of the token that is predicted next
    matched: int  # how many tokens before it equal the answer's last ones


class Prediction:
    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens, self._read = tokens, 0
        # For each index, as `Place.matched`. Both texts start together, which counts as a match.
        self._matched = np.zeros(len(tokens) + 1, np.int64)
        self._matched[0], self._last_sure = SURE_MATCH, 0

    def place_after(self, answer: list[int]) -> Place:
        """The longest match with the answer's end, and of those the nearest to the last sure one.

        That finds the place again after an insertion, a deletion or a change. `answer` must begin
        with that of the last call.
        """
        matched = self._matched
        for token in answer[self._read :]:
            matched[1:], matched[0] = (matched[:-1] + 1) * (self._tokens == token), 0
            if self._last_sure < len(self._tokens) and matched[self._last_sure + 1] > SURE_MATCH:
                self._last_sure += 1
        self._read = len(answer)
        longest = np.flatnonzero(matched >= min(matched.max(), SURE_MATCH))
        ahead = longest - self._last_sure
        at = int(longest[np.maximum(ahead, -4 * ahead).argmin()])  # Edits seldom go backwards.
        if matched[at] >= SURE_MATCH:
            self._last_sure = at
        return Place(at, int(matched[at]))

    def guesses(self, place: Place) -> dict[int, float]:
        """The next token, if there is one. The longer the match, the likelier it is."""
        chance = (place.matched + 0.3) / (place.matched + 1.3)
        return dict.fromkeys(self._tokens[place.at : place.at + 1].tolist(), chance)
