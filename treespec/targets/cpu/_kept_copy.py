"""When a model's 4-bit copy is made, and made again."""

from threading import Lock
from time import monotonic

from treespec.planning._account import Account
from treespec.targets._free_memory import free_bytes
from treespec.targets.cpu._copy import FourBitCopy
from treespec.targets.cpu._model import CpuModel

# A copy pays for its making in about this many tokens. It is made once the steps that went without
# it, and the tokens that a call may still write, add up to that.
PAYING_TOKENS = 32
# Making it again takes at most this share of the time, so a trainer that changes the weights
# between short calls is not slowed. A stale copy still drafts well after small changes.
REMAKING_SHARE = 0.02
RETRY_SECONDS = 60  # after there was no room


class KeptCopy:
    """One model's copy, if it has one. Threads may share it."""

    def __init__(self) -> None:
        self.copy: FourBitCopy | None = None
        self.account = Account()
        self._lock, self._steps_without, self._times_made, self._not_before = Lock(), 0, 0, 0.0

    def check(self, model: CpuModel, *, at_once: bool = False) -> None:
        """Drops the copy if the weights have changed, and it may be made again or cannot serve."""
        if (copy := self.copy) is None or not copy.is_stale(model):
            return
        if at_once or monotonic() >= self._not_before or not copy.fits(model):
            self._drop()

    def make(self, model: CpuModel, tokens_left: int, *, at_once: bool = False) -> None:
        """Makes the copy if that is worth it and safe. A failure only leaves the model without."""
        self._steps_without += 1
        is_worth_it = self._steps_without + tokens_left > PAYING_TOKENS
        if not (at_once or (is_worth_it and monotonic() >= self._not_before)):
            return
        with self._lock:
            if self.copy is not None:
                return
            began = monotonic()
            try:
                if not at_once and not _has_room(model):
                    raise MemoryError
                self.copy = FourBitCopy(model)
            except Exception:
                self._not_before = began + RETRY_SECONDS
                return
            # The first change is often the only one, such as a merged adapter, so it does not wait.
            pause = (monotonic() - began) / REMAKING_SHARE if self._times_made else 0
            self._not_before, self._times_made = began + pause, self._times_made + 1

    def free(self) -> None:
        self._drop()
        self._times_made, self._not_before = 0, 0.0

    def _drop(self) -> None:
        self.copy = None
        self.account.clear()


def _has_room(model: CpuModel) -> bool:
    weights = sum(each.nbytes for each in model.model.parameters())
    return free_bytes(weights) >= 2 * FourBitCopy.size_for(model)
