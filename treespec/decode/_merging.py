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

SURENESS = [0.5, 0.8]  # the edges between bands of the chance of the lookup's best guess
REST_FACTOR = 3  # A head rests longer than a lone drafter would, since the lookup goes on drafting.
LONGEST_REST = 512  # before that factor. Each rest doubles, so none is longer than all before it.


class _Outcome(NamedTuple):
    """For the mean request."""

    tokens: float
    gained: float  # more than the lookup alone would have given; it may be negative


class HeadAccounts:
    """For each band of `SURENESS`: what the head has earned there, and its steps still to rest."""

    def __init__(self) -> None:
        self.credits, self.rests = [Credit(each, LONGEST_REST) for each in (2, 1, 0)], [0, 0, 0]


class MergedDrafts(Drafts):
    """The head must earn its time with tokens that the lookup alone would have missed.

    It has an account for each band of `SURENESS`, so it can rest while text is being copied, and
    still draft as soon as the lookup is unsure.
    """

    def __init__(self, head: DeviceDrafts, lookup: RequestDrafts) -> None:
        self.head, self.lookup = head, lookup
        self.accounts = HeadAccounts()
        self._band = 0
        self._is_behind = False  # whether the head's next draft must first read a prompt
        self._cost = 0.0  # what the head's time has been worth of late, in tokens
        self._alone: Candidates | None = None  # the lookup's, in a step in which the head drafted
        self._outcome: _Outcome | None = None  # of such a step

    def add(self, own: slice, requests: list[Request], prefill: Prefill) -> None:
        self._is_behind = self.accounts.rests[0] > 0
        (self.head.add_later if self._is_behind else self.head.add)(own, requests, prefill)
        self.lookup.add(own, requests, prefill)
        self.reads_logits = self.lookup.reads_logits

    def remove(self, slot: int) -> None:
        self.lookup.remove(slot)

    def propose(self, nodes: int, cost: float) -> Candidates:
        found, live = self.lookup.propose(nodes, cost), self.head.slots.remaining > 0
        sureness = float((np.exp(found.logprobs) * (found.parents == 0))[live, 1:].max(1).min())
        self._band = int(np.searchsorted(SURENESS, sureness))
        rests = self.accounts.rests
        # A head that does not pay where the lookup is less sure cannot pay here.
        if any(rests[: self._band + 1]):
            rests[self._band] = max(0, rests[self._band] - 1)
            found.sources[:] = Source.LOOKUP_WHILE_HEAD_RESTS
            return found
        # The head can win only the chance that the lookup leaves, so its time weighs more.
        self._alone, cost = found, self._cost / max(0.01, 1 - sureness)
        return merge(self.head.propose(nodes, cost), found, np.flatnonzero(live))

    def reserve(self, width: int) -> None:
        self.head.reserve(width)

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self.head.commit(tree, accepted, output, state)

    def learn(self, verified: Verified, emitted: list[list[int]]) -> None:
        self.head.learn(verified, emitted)
        self.lookup.learn(verified, emitted)
        alone, self._alone, self._outcome = self._alone, None, None
        if alone is not None and (live := [at for at, own in enumerate(emitted) if own]):
            sizes, total = verified.tree.sizes, sum(map(len, emitted))
            without = sum(1 + _matched(alone, at, sizes[at], emitted[at]) for at in live)
            self._outcome = _Outcome(total / len(live), (total - without) / len(live))

    def pay(self, share: float) -> None:
        if self._outcome is not None and self._is_behind:  # That step's time says nothing.
            self._is_behind = False
        elif self._outcome is not None and share:
            tokens, gained = self._outcome
            self._cost += (share * tokens - self._cost) / 4
            rest = self.accounts.credits[self._band].book(gained - share * tokens)
            self.accounts.rests[self._band] = REST_FACTOR * rest

    def weights_read(self) -> int:
        return self.head.weights_read() if self._outcome is not None else 0

    def memory(self, own: slice) -> Any:
        return self.head.memory(own)


def _matched(drafts: Candidates, slot: int, rows: int, path: list[int]) -> int:
    """How much of the path lies in that slot's first rows, which are its likeliest."""
    pairs = zip(
        drafts.parents[slot, 1:rows].tolist(), drafts.tokens[slot, 1:rows].tolist(), strict=True
    )
    at = count = 0
    for row, (parent, token) in enumerate(pairs, 1):
        if parent == at and path[count : count + 1] == [token]:
            at, count = row, count + 1
    return count


def merge(head: Candidates, lookup: Candidates, slots: Iterable[int]) -> Candidates:
    """Under each parent the drafters' chances are mixed, each weighted by its best guess's."""
    batch, width = max(head.tokens.shape, lookup.tokens.shape)
    merged = Candidates.roots(batch, width)
    for at in slots:
        rows: dict[tuple[int, int], int] = {(0, -1): 0}  # by parent and token
        chances = np.zeros((2, 2 * width))
        for own, source in zip(chances, (head, lookup), strict=True):
            places = [0]
            pairs = zip(
                source.parents[at, 1:].tolist(), source.tokens[at, 1:].tolist(), strict=True
            )
            for parent, token in pairs:
                if parent == len(places):
                    break
                places.append(rows.setdefault((places[parent], token), len(rows)))
            own[places[1:]] = np.exp(source.logprobs[at, 1 : len(places)])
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
