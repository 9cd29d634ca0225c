"""What a call did, and where its time went."""

from dataclasses import dataclass, field
from time import perf_counter

FIELDS = {
    each: f"{each}_seconds" for each in ("prefill", "verify", "draft", "choose", "bookkeeping")
}


@dataclass(kw_only=True)
class Stats:
    """Counts and timings of decoding. Pass an instance as ``stats=``.

    A call adds to the totals at each step, before that step's tokens reach a streamer.
    """

    passes: int = 0
    """Forward passes of the target, the prompt's included."""
    rows: int = 0
    """Rows verified, over all requests."""
    tokens: int = 0
    """Tokens emitted, over all requests, without padding."""
    drafted: int = 0
    """Emitted tokens that the drafter had proposed."""
    sources: dict[str, int] = field(default_factory=dict)
    """For each source, the passes that it drafted for. The sources are "lookup", "self", "head",
    "model", "prediction", "grammar", and "drafter" for one of yours.
    """
    prefill_seconds: float = 0.0
    verify_seconds: float = 0.0
    """Time in the target's passes after the prefill, with their masks. A whole CUDA graph counts
    here.
    """
    draft_seconds: float = 0.0
    """Time in the drafter: proposing, and learning from each step."""
    choose_seconds: float = 0.0
    """Time spent choosing tokens: logits processors, sampling and accepting a path."""
    bookkeeping_seconds: float = 0.0
    """Time spent sizing trees, and growing and compacting the cache."""
    method: str = ""
    """What the last call verified: "tree", "chain", or "plain" for one row a pass."""
    reason: str = ""
    """Why the last call did not use trees, in some or all of its steps."""

    @property
    def seconds(self) -> float:
        """The sum of the times above. Time spent in a streamer is left out."""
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
    """Adds the time since the last lap to one of the ``*_seconds`` fields of a `Stats`."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.restart()

    def restart(self) -> None:
        """Begins a step. The time since the last lap was the caller's, and is not booked."""
        self.last = perf_counter()
        self.verifying = 0.0  # this step's seconds under "verify"

    def lap(self, account: str) -> None:
        now = perf_counter()
        seconds, self.last = now - self.last, now
        vars(self.stats)[FIELDS[account]] += seconds
        if account == "verify":
            self.verifying += seconds
