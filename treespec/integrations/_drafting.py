"""Drafting for an engine's running batch: trees of one width, for requests that come and go."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._prune import prune
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.core._truncate import truncate
from treespec.decode._devices import HOST
from treespec.decode._drafts import Drafts, RequestDrafts, Verified
from treespec.decode._merging import MergedDrafts
from treespec.decode._protocols import UNBOUNDED
from treespec.decode._request import Request, Sampling
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import Merged
from treespec.drafters._protocol import Drafter
from treespec.drafters._request import TOP_LOGITS

if TYPE_CHECKING:  # `PooledHead` needs transformers, which lookup drafting does not.
    from treespec.integrations._pooled_head import PooledHead

SHARING_VARIABLE = "TREESPEC_LEARN_ACROSS_REQUESTS"
MAX_INDEXED = 2**15  # Only this many of a prompt's last tokens are indexed for lookup.
# The most tokens of one request that are indexed in one step, since the whole batch waits for it.
INDEXED_IN_A_STEP = 2048
# The commonest tokens, which pad a tree, are counted in this many of a prompt's last tokens.
COUNTED_TOKENS = 2048


def learns_across_requests() -> bool:
    if (value := os.environ.get(SHARING_VARIABLE) or "0") not in ("0", "1"):
        raise ValueError(f"{SHARING_VARIABLE} must be 0 or 1, got {value!r}")
    return value == "1"


class Text(NamedTuple):
    """A request as the engine has it. Its last token is the root."""

    prompt: Sequence[int]
    output: Sequence[int]
    places: Tensor | None = None  # for a head: where each cached token is in the engine's KV pool

    @property
    def past(self) -> int:
        return len(self.prompt) + len(self.output) - 1

    def tail(self, count: int) -> list[int]:
        return [*self.prompt[-count:], *self.output[-count:]][-count:]


@dataclass
class _TrackedRequest:
    request: Request
    counts: Counter[int]  # how often each token occurs in the prompt's tail and in the output


class BatchDrafting:
    """Drafts for an engine's batch. Each of the engine's request objects gets a slot.

    Those objects are held by weak reference. The engine's text is authoritative: if a request's
    text has changed other than through `update`, its drafting starts again.
    """

    def __init__(
        self,
        width: int,
        branching: bool,
        vocabulary: int,
        size: int,
        table: Merged | None = None,
        head: "PooledHead | None" = None,
        *,
        is_timed: bool = True,
    ) -> None:
        """`size` is the most requests that run at once. Each one's lookup starts from `table`.

        If `is_timed`, a head drafts only as deep and as often as pays for its time. If not, the
        trees do not depend on the clock.
        """
        self.is_timed = is_timed
        self.width, self.vocabulary, self.table, self.head = width, vocabulary, table, head
        chain = [[0] * depth for depth in range(1, max(2, width))]
        self.shape = None if branching else Topology.from_choices(chain)
        self.slots = Slots(Workspace(HOST), size)
        self.requests: WeakKeyDictionary[Any, _TrackedRequest] = WeakKeyDictionary()
        self.lookup = RequestDrafts(self.new_lookup(), self.slots, vocabulary, INDEXED_IN_A_STEP)
        self.drafts: Drafts = self.lookup
        if head is not None:
            self.drafts = MergedDrafts(head.open(self.slots, self.shape), self.lookup)

    def new_lookup(self) -> Drafter:
        return (self.table or Merged())._variant(
            self.shape, keeps_learning=learns_across_requests()
        )

    def clear(self) -> None:
        self.forget(lambda _: True)
        self.lookup.drafter = self.new_lookup()

    def forget(self, is_gone: Callable[[Any], bool]) -> None:
        for key in list(filter(is_gone, self.requests)):
            del self.requests[key]
        for request in {*self.slots.running()} - {each.request for each in self.requests.values()}:
            self.drafts.remove(request.slot)
            self.slots.requests[request.slot] = None
            self.slots.remaining[request.slot] = self.slots.past[request.slot] = 0

    def propose(self, keys: Sequence[Any], texts: Sequence[Text], out: np.ndarray) -> None:
        """Writes tokens and parents to `out`, ``[2, B, width]``.

        Requests that are not among `keys` have left the batch, and are forgotten.
        """
        running = dict(zip(keys, texts, strict=True))
        self.forget(lambda key: key not in running or not self._is_in_sync(key, running[key]))
        for key, text in running.items():
            is_new = key not in self.requests
            if is_new:
                self._add(key, text)
            slot = self.requests[key].request.slot
            if self.head is not None and (is_new or self.head.is_full(slot)):
                self.head.read_text(slot, text.tail, text.places)

        nodes = self.width - 1
        self._began = perf_counter()
        found = self.drafts.propose(max(1, nodes), 0.0)
        self._draft_seconds = perf_counter() - self._began
        if error := next((each.error for each in self.slots.running() if each.error), None):
            raise error
        found.tokens[:, 0] = self.slots.root
        # The head's chain and the lookup's chain may differ, and then merge into a tree with
        # branches.
        if self.shape is not None:
            for slot in (each.slot for each in self.slots.running()):
                _keep_likeliest_chain(found.parents[slot], found.logprobs[slot])
        best = prune(Tree(found.tokens, found.parents), found.logprobs, nodes=nodes).tree
        self._trees = np.zeros((2, len(self.slots), self.width), np.int64)
        for at, tracked in enumerate(self.requests[key] for key in keys):
            used = tracked.request.slot, slice(best.sizes[tracked.request.slot])
            rows = self._pad_to_width(
                best.tokens[used].tolist(), best.parents[used].tolist(), tracked.counts
            )
            out[:, at] = self._trees[:, tracked.request.slot] = rows

    def _is_in_sync(self, key: Any, text: Text) -> bool:
        slot = self.requests[key].request.slot
        return (self.slots.position[slot], self.slots.root[slot]) == (text.past, *text.tail(1))

    def _add(self, key: Any, text: Text) -> None:
        slots, slot = self.slots, self.slots.requests.index(None)
        # An engine may represent an image by ids that are outside the vocabulary.
        tokens = [each for each in text.tail(MAX_INDEXED) if 0 <= each < self.vocabulary]
        request = Request(
            prompt=tokens, limit=UNBOUNDED, end_tokens=set(), sampling=Sampling(), slot=slot
        )
        self.requests[key] = _TrackedRequest(request, Counter(tokens[-COUNTED_TOKENS:]))
        slots.requests[slot], slots.remaining[slot] = request, UNBOUNDED
        slots.root[slot], slots.position[slot], slots.past[slot] = *text.tail(1), text.past, 0
        self.lookup.start(request)

    def _pad_to_width(
        self, tokens: list[int], parents: list[int], counts: Counter[int]
    ) -> tuple[list[int], list[int]]:
        """Pads a tree to the engine's fixed width, and returns its tokens and parents.

        The engine verifies the spare rows anyway. So where the tree may branch, they become
        children of the root that guess the text's commonest tokens. Siblings must differ, or an
        engine's sampler would count a token's probability twice. Any rows still left form a chain
        of token 0 below the last row.
        """
        if self.shape is not None:
            length = next((at for at in range(1, len(tokens)) if parents[at] != at - 1), None)
            tokens, parents = tokens[:length], parents[:length]
        elif len(tokens) < self.width:
            taken = {token for token, parent in zip(tokens, parents, strict=True) if parent == 0}
            common = (token for token, _ in counts.most_common(self.width))
            tokens += [token for token in common if token not in taken][: self.width - len(tokens)]
            parents += [0] * (len(tokens) - len(parents))
        chain = range(len(tokens) - 1, self.width - 1)
        return tokens + [0] * len(chain), [*parents, *chain]

    def update(
        self,
        keys: Sequence[Any],
        emitted: list[list[int]],
        logits: Tensor,
        states: Tensor | None = None,
        places: Tensor | None = None,
    ) -> None:
        """Learns from a step: each request's `emitted` tokens, and the ``[B * width, V]`` logits.

        A head also needs those rows' hidden `states`, and their `places` in the KV pool.
        """
        slots, out_of_sync = self.slots, set()
        order = [self.requests[key].request.slot for key in keys]
        rows, tokens = paths = np.full((2, len(slots), self.width), -1)
        # An `Accepted` path must hold at least the root. `truncate`, below, then empties the paths
        # of the slots that accepted nothing in this step.
        paths[:, :, 0] = 0
        counts, starts = np.zeros((2, len(slots)), np.int64)
        starts[order], by_slot = self.width * np.arange(len(keys)), [list[int]()] * len(slots)
        for key, slot, new_tokens in zip(keys, order, emitted, strict=True):
            if (path := _path_of(self._trees[:, slot], new_tokens)) is None:
                out_of_sync.add(key)
                continue
            rows[slot, : len(new_tokens)], tokens[slot, : len(new_tokens)], counts[slot] = (
                path,
                new_tokens,
                len(new_tokens),
            )
            by_slot[slot] = new_tokens
            self.requests[key].counts.update(new_tokens)
        accepted = truncate(Accepted(rows, tokens, counts.clip(1)), limit=counts)
        if self.head is not None:
            assert states is not None
            assert places is not None
            self.head.commit(states, accepted.rows[order], places)
        slots.advance(tokens, counts)
        values, top_tokens = logits.topk(min(TOP_LOGITS, logits.shape[-1]))
        top = [values.float().cpu().numpy(), top_tokens.cpu().numpy()]
        verified = Verified(Tree(*self._trees), accepted, counts, logits, starts, top, False)
        self.drafts.learn(verified, by_slot)
        if self.is_timed:  # A head reads the step's rows at its next draft, and is charged then.
            self.drafts.record_time_share(self._draft_seconds / (perf_counter() - self._began))
        self.forget(out_of_sync.__contains__)


def _keep_likeliest_chain(parents: np.ndarray, logprobs: np.ndarray) -> None:
    """Rewrites `logprobs` so that `prune` picks the chain of likeliest children first."""
    rows, row = np.arange(len(parents)), 0
    while len(children := rows[(parents == row) & (rows > row)]):
        row = children[logprobs[children].argmax()]
        logprobs[children] = -np.inf
        logprobs[row] = 0


def _path_of(tree: np.ndarray, emitted: list[int]) -> list[int] | None:
    """Returns the rows of the path along which the engine accepted the `emitted` tokens.

    Returns None if the tree has no such path, as when the engine only simulates acceptance.
    """
    tokens, parents = tree.tolist()
    edges, rows = list(zip(parents, tokens, strict=True)), [0]
    for token in emitted[:-1]:
        try:
            rows.append(edges.index((rows[-1], token), 1))
        except ValueError:
            return None
    return rows
