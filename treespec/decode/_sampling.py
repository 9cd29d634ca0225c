"""Choosing tokens for many rows at once, each by its own request's `Sampling`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treespec.core._accept import accept_greedy
from treespec.core._sampling import accept_sampled
from treespec.core._tree import Tree
from treespec.decode._request import Request, Rule
from treespec.decode._slots import Slots

# The token of a row whose scores are not a valid distribution. It is in no vocabulary, so no child
# matches it and the path ends there.
NO_TOKEN = 2**32 - 1


class Mode(NamedTuple):
    """The sampling operations that at least one request in a batch needs.

    Running an operation changes nothing for the requests that do not need it.
    """

    rules: frozenset[Rule]
    penalty: bool
    top_k: int  # the largest top_k under `Rule.TORCH`, rounded up to a power of two
    top_p: bool
    top_p_alone: bool  # whether a request has a top_p and no top_k
    min_p: bool
    grammar: bool


def mode_of(requests: list[Request]) -> Mode:
    settings = [each.sampling for each in requests]
    by_torch = [each for each in settings if each.rule == Rule.TORCH]
    top_k = max((each.top_k for each in by_torch), default=0)
    return Mode(
        frozenset(each.rule for each in settings),
        any(each.penalty != 1 for each in settings),
        top_k and 1 << (top_k - 1).bit_length(),
        any(each.top_p < 1 for each in by_torch),
        any(each.top_p < 1 and not each.top_k for each in by_torch),
        any(each.min_p > 0 for each in by_torch),
        any(each.grammar for each in requests),
    )


class Sampler:
    """Holds each slot's settings on the device. It reads no value on the host."""

    def __init__(self, slots: Slots) -> None:
        self.workspace, self.state = slots.workspace, slots.state
        self._floats = np.ones((5, len(slots)), np.float32)
        self._integers = np.zeros((2, len(slots)), np.int64)

    def add(self, requests: list[Request], vocabulary: int) -> None:
        places, settings = [each.slot for each in requests], [each.sampling for each in requests]
        # transformers drops the tokens whose running total is at most 1 - top_p.
        self._floats.T[places] = [
            (s.temperature, s.top_p, 1 - s.top_p if s.top_p < 1 else -1, s.min_p, s.penalty)
            for s in settings
        ]
        # Keep the temperature and top_p above 0 after rounding to float32.
        self._floats[:2].clip(min=np.finfo(np.float32).tiny, out=self._floats[:2])
        self._integers.T[places] = [(each.rule, each.top_k) for each in settings]
        floats = self.workspace.upload("sampling floats", self._floats)
        self.temperature, self.top_p, self.tail, self.min_p, self.penalty = floats
        self.rules, self.top_k = self.workspace.upload("sampling integers", self._integers)
        if any(each.penalty != 1 for each in settings):
            self.seen = self.workspace.buffer("seen", (len(self.rules), vocabulary), torch.bool)
            self.seen[places[0] : places[-1] + 1] = False
            seen = [[*each.sampling.penalised, *each.tokens] for each in requests]
            tokens = np.concatenate(seen).astype(np.int64)
            owners = np.repeat(places, [len(each) for each in seen])
            known = (tokens >= 0) & (tokens < vocabulary)
            self.note(owners[known], tokens[known])

    def settings_of(self, request: Request) -> tuple[int, float, int, float, float]:
        """Returns its seed, temperature, top-k, top-p and min-p, rounded as `seeded` takes them."""
        sampling = request.sampling
        temperature, top_p, _, min_p, _ = self._floats[:, request.slot].tolist()
        temperature *= sampling.rule != Rule.GREEDY
        return sampling.seed, temperature, sampling.top_k, top_p, min_p

    def note(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Records each token as seen in its slot, so that the repetition penalty applies to it."""
        places = torch.from_numpy(slots * self.seen.shape[1] + tokens)
        places = places.to(self.seen.device, non_blocking=self.seen.is_cuda)
        self.seen.view(-1).index_fill_(0, places, True)

    def penalised(self, logits: Tensor, slots: Tensor, paths: Tensor | None = None) -> Tensor:
        """Returns the scores after the repetition penalty.

        `paths`, ``[rows, N]``, has the drafted tokens that lead to each row, which count as seen.
        """
        scores, seen, penalty = (
            logits.float(),
            self.seen.index_select(0, slots),
            self.penalty[slots, None],
        )
        if paths is not None:
            seen.scatter_(1, paths.clamp(max=seen.shape[1] - 1), True)
        return torch.where(scores < 0, scores * penalty, scores / penalty).where(seen, scores)

    def seeded(self, scores: Tensor, slots: Tensor, depths: Tensor | int) -> Tensor:
        is_valid = scores.amax(-1).isfinite()
        scores = scores.float().where(is_valid[:, None], 0)[:, None]
        path = accept_sampled(
            _roots(slots),
            scores,
            seed=self.state.seed[slots].view(torch.uint64),
            position=self.state.position[slots] + depths,
            temperature=self.temperature[slots],
            top_k=self.top_k[slots],
            top_p=self.top_p[slots],
            min_p=self.min_p[slots],
        )
        tokens: Tensor = path.tokens[:, 0].where(is_valid, NO_TOKEN)
        return tokens

    def by_noise(self, scores: Tensor, slots: Tensor, noise: Tensor, mode: Mode) -> Tensor:
        """Samples a token for each row exactly as transformers would, given the same noise.

        The filters keep the tokens that transformers' do. The draw is `torch.multinomial`'s: the
        argmax of the probabilities divided by exponential noise.
        """
        scores = scores.float() / self.temperature[slots, None]
        sorts = mode.top_p and (mode.top_p_alone or not _sorts_ties_in_order(scores))
        if mode.top_k:
            top_k, best = self.top_k[slots, None], scores.topk(min(mode.top_k, scores.shape[1]))
            least = best.values.gather(1, (top_k - 1).clamp_(0, best.values.shape[1] - 1))
            scores.masked_fill_(scores < least.where(top_k > 0, -torch.inf), -torch.inf)
            if mode.top_p and not sorts:
                _keep_nucleus(scores, best.indices, self.tail[slots, None])
        if sorts:
            rising, order = scores.sort()
            dropped = rising.softmax(-1).cumsum(-1) <= self.tail[slots, None]
            dropped[:, -1].fill_(False)
            scores.masked_fill_(dropped.scatter(1, order, dropped), -torch.inf)
        if mode.min_p:
            chances = scores.softmax(-1)
            least = self.min_p[slots, None] * chances.amax(-1, keepdim=True)
            scores.masked_fill_(chances < least, -torch.inf)
        chances = scores.softmax(-1)
        return argmax(chances / noise).masked_fill(chances[:, 0].isnan(), NO_TOKEN)


def _sorts_ties_in_order(scores: Tensor) -> bool:
    """Elsewhere only the sort itself can tell which of two equal tokens transformers would drop."""
    return scores.is_cuda


def _keep_nucleus(scores: Tensor, best: Tensor, tail: Tensor) -> None:
    """Rules out each row's least likely tokens, for as long as they add up to at most `tail`.

    `best` has each row's likeliest tokens in order, so the vocabulary need not be sorted. Any other
    token must be ruled out already, or tie with the last of them. Of tokens that tie, the lowest
    are ruled out first, as after transformers' sort.
    """
    order = best.flip(1)
    rising, chances = scores.gather(1, order), scores.softmax(-1).gather(1, order)
    lowest = rising[:, :1]
    unlisted = (scores == lowest).sum(1, keepdim=True) - (rising == lowest).sum(1, keepdim=True)
    totals = chances.double().cumsum(1) + unlisted * chances[:, :1].double()
    first = (totals.float()[:, :-1] <= tail).sum(1, keepdim=True)
    edge = rising.gather(1, first).where(tail >= 0, -torch.inf)
    below = totals.where(rising < edge, 0).amax(1, keepdim=True)

    # Count how many of the tokens at the edge go too. A GPU sums one long line far faster than a
    # few rows.
    is_edge = scores == edge
    counts = is_edge.flatten().cumsum(0, dtype=torch.int32).view_as(scores)
    before = counts[:, :1] - is_edge[:, :1].int()
    # A total is compared after rounding to float32, which takes it to `tail` from up to half way
    # to the next number.
    bound = (tail.double() + tail.nextafter(tail + 1).double()) / 2
    going = ((bound - below) / chances.gather(1, first)).floor().nan_to_num(0)
    last = (before + going.clamp(0, scores.shape[1]).int()).minimum(counts[:, -1:] - 1)
    scores.masked_fill_((scores < edge) | (is_edge & (counts <= last)), -torch.inf)


def argmax_of_allowed(scores: Tensor) -> Tensor:
    """As `argmax`, but a row in which every token is ruled out gives `NO_TOKEN`."""
    best = argmax(scores)
    return best.masked_fill(scores.gather(1, best[:, None])[:, 0] == -torch.inf, NO_TOKEN)


def argmax(scores: Tensor) -> Tensor:
    """Returns each row's best token. On a CPU it uses the core, which is far faster than torch."""
    if not scores.is_cpu:
        return scores.argmax(-1)
    tokens: Tensor = accept_greedy(
        Tree.empty(1, batch=len(scores), like=scores), scores[:, None]
    ).tokens
    return tokens[:, 0]


def _roots(like: Tensor) -> Tree:
    """A tree of one row for each element."""
    zeros = torch.zeros_like(like)[:, None]
    return Tree(zeros, zeros)
