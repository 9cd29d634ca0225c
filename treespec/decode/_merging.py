"""Drafting with a head and a lookup together, in one tree."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from treespec.core._accepted import Accepted
from treespec.core._prune import prune
from treespec.core._tree import Tree
from treespec.decode._candidates import Candidates, Source
from treespec.decode._drafts import DeviceDrafts, Drafts, RequestDrafts, Verified
from treespec.decode._protocols import Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._sizing import Credit

# The lookup's confidence is the probability of its best first token. These edges split that range
# into three bands.
CONFIDENCE_EDGES = [0.5, 0.8]
# The head's rests are this many times as long as a lone drafter's, since the lookup still drafts.
REST_FACTOR = 3
# In steps, before `REST_FACTOR` is applied. Rests double in length, so the next one is never much
# longer than all earlier ones together.
LONGEST_HEAD_REST = 512


class _Outcome(NamedTuple):
    """The tokens of a step in which the head drafted, averaged over the requests."""

    tokens: float
    gained: float  # tokens beyond what the lookup alone would have given; may be negative


class HeadAccounts:
    """For each band of confidence: the head's `Credit`, and how many more steps it will rest."""

    def __init__(self) -> None:
        self.credits, self.rests = (
            [Credit(each, LONGEST_HEAD_REST) for each in (2, 1, 0)],
            [0, 0, 0],
        )


class MergedDrafts(Drafts):
    """Drafts from a head and a lookup, merged into one tree.

    The head rests (is skipped for some steps) unless it pays for its time with tokens that the
    lookup alone would have missed. That balance is kept for each band of confidence, so the head
    can rest while text is being copied, and still draft as soon as the lookup is unsure.
    """

    def __init__(self, head: DeviceDrafts, lookup: RequestDrafts) -> None:
        self.head, self.lookup = head, lookup
        self.accounts = HeadAccounts()
        self._band = 0
        self._is_behind = False  # whether the head's next draft must first read a prompt
        self._cost = 0.0  # a moving average of the head's time, expressed in tokens
        # The lookup's candidates and the step's outcome. Both are None unless the head drafted.
        self._lookup_only: Candidates | None = None
        self._outcome: _Outcome | None = None

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        self._is_behind = self.accounts.rests[0] > 0
        (self.head.add_later if self._is_behind else self.head.add)(indices, requests, prefill)
        self.lookup.add(indices, requests, prefill)
        self.reads_logits = self.lookup.reads_logits

    def remove(self, slot: int) -> None:
        self.lookup.remove(slot)

    def propose(self, nodes: int, cost: float) -> Candidates:
        found, live = self.lookup.propose(nodes, cost), self.head.slots.remaining > 0
        confidence = float((np.exp(found.logprobs) * (found.parents == 0))[live, 1:].max(1).min())
        self._band = int(np.searchsorted(CONFIDENCE_EDGES, confidence))
        rests = self.accounts.rests
        # The head also rests if it is resting in a lower band: if it does not pay where the lookup
        # is less sure, it cannot pay here.
        if any(rests[: self._band + 1]):
            rests[self._band] = max(0, rests[self._band] - 1)
            found.sources[:] = Source.LOOKUP_WHILE_HEAD_RESTS
            return found
        # The head can add tokens only when the lookup is wrong, so its cost is divided by the
        # probability of that.
        self._lookup_only, cost = found, self._cost / max(0.01, 1 - confidence)
        return merge(self.head.propose(nodes, cost), found, np.flatnonzero(live))

    def reserve(self, width: int) -> None:
        self.head.reserve(width)

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self.head.commit(tree, accepted, output, state)

    def learn(self, verified: Verified, emitted: list[list[int]]) -> None:
        self.head.learn(verified, emitted)
        self.lookup.learn(verified, emitted)
        alone, self._lookup_only, self._outcome = self._lookup_only, None, None
        if alone is not None and (live := [at for at, tokens in enumerate(emitted) if tokens]):
            sizes, total = verified.tree.sizes, sum(map(len, emitted))
            without = sum(1 + _matched(alone, at, sizes[at], emitted[at]) for at in live)
            self._outcome = _Outcome(total / len(live), (total - without) / len(live))

    def record_time_share(self, share: float) -> None:
        if self._outcome is not None and self._is_behind:
            # The head also read a prompt in this step, so the step's time is not typical.
            self._is_behind = False
        elif self._outcome is not None and share:
            tokens, gained = self._outcome
            self._cost += (share * tokens - self._cost) / 4
            rest = self.accounts.credits[self._band].book(gained - share * tokens)
            self.accounts.rests[self._band] = REST_FACTOR * rest

    def last_cost(self) -> float:
        return self.head.last_cost() if self._outcome is not None else 0

    def memory(self, indices: slice) -> Any:
        return self.head.memory(indices)


def _matched(drafts: Candidates, slot: int, rows: int, path: list[int]) -> int:
    """Counts the tokens of `path` that the slot's first `rows` rows, its likeliest, would match."""
    pairs = zip(
        drafts.parents[slot, 1:rows].tolist(), drafts.tokens[slot, 1:rows].tolist(), strict=True
    )
    at = count = 0
    for row, (parent, token) in enumerate(pairs, 1):
        if parent == at and path[count : count + 1] == [token]:
            at, count = row, count + 1
    return count


def merge(head: Candidates, lookup: Candidates, slots: Iterable[int]) -> Candidates:
    """Merges the head's and the lookup's trees for each of `slots`.

    Under each parent, a token's probability is a weighted mean of the two drafters' probabilities.
    A drafter's weight is the probability of its best guess under that parent.
    """
    batch, width = max(head.tokens.shape, lookup.tokens.shape)
    merged = Candidates.roots(batch, width)
    for at in slots:
        rows: dict[tuple[int, int], int] = {(0, -1): 0}  # by parent and token
        chances = np.zeros((2, 2 * width))
        for by_source, source in zip(chances, (head, lookup), strict=True):
            places = [0]
            pairs = zip(
                source.parents[at, 1:].tolist(), source.tokens[at, 1:].tolist(), strict=True
            )
            for parent, token in pairs:
                if parent == len(places):
                    break
                places.append(rows.setdefault((places[parent], token), len(rows)))
            by_source[places[1:]] = np.exp(source.logprobs[at, 1 : len(places)])
        parents, tokens = np.array(list(rows)).T
        by_head, by_lookup = np.nan_to_num(chances[:, : len(rows)])
        head_best, lookup_best = (_best_sibling(each, parents) for each in (by_head, by_lookup))
        mixed = (head_best * by_head + lookup_best * by_lookup) / (head_best + lookup_best + 1e-30)
        logprobs = np.log(mixed.clip(1e-30, 1))
        sources = np.select(
            [by_lookup == 0, by_head > 0, head_best > 0], list(Source)[:3], Source.LOOKUP_BELOW_HEAD
        )
        tree, kept = prune(Tree(tokens.clip(0), parents), logprobs, nodes=width - 1)
        merged.tokens[at], merged.parents[at] = tree.tokens, tree.parents
        merged.logprobs[at], merged.sources[at] = logprobs[kept], sources[kept]
    return merged


def _best_sibling(chances: np.ndarray, parents: np.ndarray) -> np.ndarray:
    best = np.zeros_like(chances)
    np.maximum.at(best, parents, chances)
    return np.asarray(best[parents])
