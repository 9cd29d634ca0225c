"""Noticing a head that does not fit. It never changes the text, so nothing else would show it."""

import warnings

GUESSES, HITS = 32, 3  # A head that fits guesses a third of the tokens or more.


class Trial:
    """Compares a head's first guesses with the target's likeliest tokens."""

    def __init__(self) -> None:
        self.name, self.is_open = "the head", True
        self._guesses = self._hits = 0

    def record(self, is_hit: bool) -> None:
        self._guesses, self._hits = self._guesses + 1, self._hits + int(is_hit)
        if not self.is_open or (self._hits < HITS and self._guesses < GUESSES):
            return
        self.is_open = False
        if self._hits < HITS:
            warnings.warn(
                f"{self.name} guessed only {self._hits} of {self._guesses} next tokens, so it does "
                "not speed this model up. The text is still right. The likely causes: it was "
                "trained for another model or fine-tune, the prompt lacks the model's chat "
                "template, or its config names the wrong layers of the target. `treespec bench "
                "--drafter` shows its acceptance, and `treespec train` makes one that fits.",
                RuntimeWarning,
                stacklevel=2,
            )
