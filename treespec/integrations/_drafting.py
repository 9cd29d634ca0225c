"""Drafting for an engine's running batch: trees of one width, for requests that come and go."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from treespec.core._topology import Topology
from treespec.decode._devices import HOST
from treespec.decode._protocols import UNBOUNDED
from treespec.decode._slots import Slots
from treespec.decode._workspace import Workspace
from treespec.drafters._drafters import Merged
from treespec.drafters._lookup import TOP_LOGITS
from treespec.drafters._protocol import Drafter
from treespec.drafters._source import Source, Step
from treespec.planning._curve import MeasuredCurve
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import Sizing
from treespec.speculation._speculator import Speculator
from treespec.speculation._tree_source import TreeSource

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


class CommonTokens(TreeSource):
    """Guesses each text's commonest tokens after the root, for rows that would otherwise be spare.

    The engine verifies those rows anyway. The chances are so low that any other guess comes first.
    """

    def __init__(self, batch: int, width: int) -> None:
        super().__init__(batch, None)
        self._trees, self._counts = Trees.roots(batch, 1 + width), dict[int, Counter[int]]()
        self._trees.logprobs[:] = -20 - np.arange(1 + width) / width
        self._until_sorted = [0] * batch  # in tokens. A long text's order changes slowly.

    def start(self, slot: int, text: list[int]) -> None:
        self._counts[slot], self._until_sorted[slot] = Counter(text[-COUNTED_TOKENS:]), 0

    def remove(self, slot: int) -> None:
        self._counts.pop(slot, None)

    def propose(self, nodes: int, price: float) -> Trees:
        tokens, parents, _ = self._trees
        for slot, counts in self._counts.items():
            if self._until_sorted[slot] <= 0:
                common = [token for token, _ in counts.most_common(tokens.shape[1] - 1)]
                tokens[slot, 1 : 1 + len(common)], parents[slot] = common, range(tokens.shape[1])
                parents[slot, : 1 + len(common)], self._until_sorted[slot] = 0, len(counts) // 64
        return self._trees

    def learn(self, step: Step) -> None:
        for slot, counts in self._counts.items():
            counts.update(emitted := step.emitted(slot))
            self._until_sorted[slot] -= len(emitted)


class EngineDrafting:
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

        If `is_timed`, a head drafts only as deep and as often as pays for its time. If not, a
        request's trees depend neither on the clock nor on the other requests.
        """
        self.width, self.vocabulary, self.table, self.head = width, vocabulary, table, head
        chain = [[0] * depth for depth in range(1, max(2, width))]
        self.shape = None if branching else Topology.from_choices(chain)
        self.slots, self.common = Slots(Workspace(HOST), size), CommonTokens(size, width)
        self.requests: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # with their slots
        self.common.serve(branching)
        self._sources: list[Source] = [self.common]
        self._sources += [] if head is None else [head.open(self.slots, self.shape)]
        curve = MeasuredCurve() if is_timed else None
        nodes = None if is_timed else width - 1
        self._sizing = Sizing(
            size, curve, nodes=nodes, widths=[width], only_listed=True, packs=True
        )
        self.clear()

    def new_lookup(self) -> Drafter:
        keeps_learning = learns_across_requests()
        return (self.table or Merged())._variant(self.shape, keeps_learning=keeps_learning)

    def clear(self) -> None:
        """Forgets all requests, and what they have taught."""
        self.forget(lambda _: True)
        sizing, is_chain = self._sizing, self.shape is not None
        self.speculator = Speculator._for_loop(
            self.slots.values, self.new_lookup(), self._sources, sizing, pace=INDEXED_IN_A_STEP
        )
        self.speculator._configure(sizing, self.vocabulary, is_chain, calibrates=sizing.is_timed)

    def forget(self, is_gone: Callable[[Any], bool]) -> None:
        for key in list(filter(is_gone, self.requests)):
            del self.requests[key]
        for slot in {*np.flatnonzero(self.slots.remaining).tolist()} - {*self.requests.values()}:
            self.speculator._stop(slot)
            self.slots.remaining[slot] = self.slots.past[slot] = 0

    def propose(self, keys: Sequence[Any], texts: Sequence[Text], out: np.ndarray) -> None:
        """Writes tokens and parents to `out`, ``[2, B, width]``.

        Requests that are not among `keys` have left the batch, and are forgotten.
        """
        running = dict(zip(keys, texts, strict=True))
        self.forget(lambda key: key not in running or not self._is_in_sync(key, running[key]))
        for key, text in running.items():
            if is_new := key not in self.requests:
                self._add(key, text)
            if self.head is not None and (is_new or self.head.is_full(self.requests[key])):
                self.head.read_text(self.requests[key], text.tail, text.places)

        tree, rows = self.speculator._plan(self.width)[0], np.arange(self.width)
        # The engine has no padding, so any rows left form a chain of token 0 below the last row.
        # Siblings must differ, or its sampler would count a token's probability twice.
        tree.assign(tree.tokens, np.where(rows < tree.sizes[:, None], tree.parents, rows - 1))
        order = [self.requests[key] for key in keys]
        out[0], out[1], self._proposed_at = tree.tokens[order], tree.parents[order], perf_counter()

    def _is_in_sync(self, key: Any, text: Text) -> bool:
        slot = self.requests[key]
        return (self.slots.position[slot], self.slots.root[slot]) == (text.past, *text.tail(1))

    def _add(self, key: Any, text: Text) -> None:
        slots, slot = self.slots, self.slots.remaining.tolist().index(0)
        # An engine may represent an image by ids that are outside the vocabulary.
        tokens = [each for each in text.tail(MAX_INDEXED) if 0 <= each < self.vocabulary]
        self.speculator._start(slot, tokens, [], (), None, None)
        self.common.start(slot, tokens)
        self.requests[key], slots.remaining[slot] = slot, UNBOUNDED
        slots.root[slot], slots.position[slot], slots.past[slot] = *text.tail(1), text.past, 0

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
        speculator, order = self.speculator, [self.requests[key] for key in keys]
        values, tokens = logits.topk(min(TOP_LOGITS, logits.shape[-1]))
        top, seconds = (values.float().cpu(), tokens.cpu()), perf_counter() - self._proposed_at
        by_slot = dict(zip(order, emitted, strict=True))
        # Tokens are no path of their tree if the engine only simulates acceptance.
        is_path = [speculator._follow(at, by_slot.get(at, [])) for at in range(len(self.slots))]
        speculator._starts[order] = self.width * np.arange(len(keys))
        if self.head is not None:
            assert states is not None
            assert places is not None
            self.head.commit(states, speculator._paths.rows[order], places)
        speculator._learn(speculator._paths, None, logits, *top)
        speculator._settle(seconds)
        self.forget(lambda key: not is_path[self.requests[key]])
