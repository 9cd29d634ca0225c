"""What a call did, and where its time went."""

from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter


@dataclass(kw_only=True)
class Stats:
    """Pass one as ``stats=``. A call adds to it, before each step's tokens reach a streamer."""

    passes: int = 0
    """Forward passes of the target, the prompt's included."""
    rows: int = 0
    """Rows verified, over all requests."""
    tokens: int = 0
    """Tokens emitted, over all requests, without padding."""
    drafted: int = 0
    """Those among them that the drafter had proposed."""
    prefill_seconds: float = 0.0
    verify_seconds: float = 0.0
    """In the target's later passes, with their masks. A CUDA graph counts here as a whole."""
    draft_seconds: float = 0.0
    """In the drafter: proposing, and learning from each step."""
    choose_seconds: float = 0.0
    """In choosing tokens: logits processors, sampling and accepting a path."""
    bookkeeping_seconds: float = 0.0
    """Sizing trees, and growing and compacting the cache."""
    method: str = ""
    """What the last call verified: "tree", "chain", or "plain" for one row a pass."""
    reason: str = ""
    """Why that call had no trees, or not in every step."""

    @property
    def seconds(self) -> float:
        """All of the above. Time spent in a streamer is left out."""
        model = self.prefill_seconds + self.verify_seconds
        return model + self.draft_seconds + self.choose_seconds + self.bookkeeping_seconds

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(1, self.passes)

    def _summary(self, seconds: float) -> str:
        return (
            f"{self.tokens} tokens in {self.passes} passes: {self.tokens_per_pass:.2f} tokens a "
            f"pass, {self.tokens / seconds:.1f} tokens a second"
        )


class Stopwatch:
    """Books the time since the last lap to one of the statistics."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.restart()

    def restart(self) -> None:
        """Begins a step. The time since the last lap was the caller's, and is not booked."""
        self.last = perf_counter()
        self.step: defaultdict[str, float] = defaultdict(float)  # seconds, by account

    def lap(self, account: str) -> None:
        now = perf_counter()
        seconds, self.last = now - self.last, now
        self.step[account] += seconds
        name = f"{account}_seconds"
        setattr(self.stats, name, getattr(self.stats, name) + seconds)
