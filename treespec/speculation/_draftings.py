"""The source for drafters that are written in Python, and work on one request at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.core._accepted import Accepted
from treespec.core._choices import MAX_PATHS
from treespec.core._tree import Tree
from treespec.drafters._protocol import Drafting
from treespec.drafters._source import Step
from treespec.planning._account import Account
from treespec.speculation._tree_source import TreeSource

OnError = Callable[[int, Exception], None]  # is given the slot whose drafter raised the error


class Trees(NamedTuple):
    """What a `TreeSource` proposes, as ``[B, N]`` arrays."""

    tokens: NDArray[np.int64]
    parents: NDArray[np.int64]
    logprobs: NDArray[np.float32]

    @classmethod
    def roots(cls, batch: int, width: int) -> "Trees":
        parents = np.tile(np.arange(width), (batch, 1))
        return cls(np.zeros_like(parents), parents, np.zeros(parents.shape, np.float32))


def reraise(slot: int, error: Exception) -> None:
    raise error


class Draftings(TreeSource):
    def __init__(self, remaining: NDArray[np.int64], on_error: OnError) -> None:
        super().__init__(len(remaining), Account())
        self._remaining, self._on_error = remaining, on_error
        self._draftings: dict[int, Drafting] = {}
        # If it is a list, an update's error goes there, and the request goes on without drafts.
        self.errors: list[Exception] | None = None
        self.serve(0)

    def start(self, slot: int, drafting: Drafting) -> None:
        self._draftings[slot] = drafting
        self.serve(len(self._draftings))

    def remove(self, slot: int) -> None:
        self._draftings.pop(slot, None)
        self.serve(len(self._draftings))

    def propose(self, nodes: int, price: float) -> Trees:
        drafts = {}
        for slot, drafting in self._draftings.items():
            try:
                if self._remaining[slot] > 1:
                    drafts[slot] = _read_draft(drafting.propose(nodes))
            except Exception as error:
                self._on_error(slot, error)
        width = max((len(tokens) for tokens, _, _ in drafts.values()), default=1)
        trees = Trees.roots(len(self._remaining), width)
        for slot, draft in drafts.items():
            rows = slot, slice(len(draft[0]))
            trees.tokens[rows], trees.parents[rows], trees.logprobs[rows] = draft
        return trees

    def learn(self, step: Step) -> None:
        trees, paths, logits = step.tree, step.accepted, step.logits
        for slot, drafting in list(self._draftings.items()):
            if not (count := step.counts[slot]):
                continue
            size, start = int(trees.sizes[slot]), int(step.starts[slot])
            tree = Tree(trees.tokens[slot, :size], trees.parents[slot, :size])
            path = Accepted(paths.rows[slot, :size], paths.tokens[slot, :size], count)
            own = logits if logits is None or len(logits.shape) == 2 else logits[slot]
            try:
                drafting.update(tree, path, None if own is None else own[start : start + size])
            except Exception as error:
                if self.errors is None:
                    self._on_error(slot, error)
                else:
                    self.errors.append(error)
                    self.remove(slot)


def _read_draft(draft: Any) -> tuple[list[int], list[int], list[float]]:
    """Returns a draft's tokens, parents and log-probabilities.

    Siblings with the same token are merged. A row whose token no tree can hold is dropped with its
    descendants, and so are the rows past the most that a tree can have.
    """
    given_tokens, given_parents, stated = _draft_fields(draft)
    tokens, parents, logprobs = [0], [0], [0.0]
    children: list[dict[int, int]] = [{}]  # for each row: its children's rows, by token
    rows: list[int | None] = [0]  # for each row of the draft: its new row, or None if dropped
    for index in range(1, len(given_tokens)):
        token, above = given_tokens[index], given_parents[index]
        if not 0 <= above <= index:
            raise ValueError(f"a draft's row {index} needs an earlier parent, got {above}")
        parent = rows[above] if above < index else None
        if parent is None or not 0 <= token < 2**32 or len(tokens) > MAX_PATHS:
            rows.append(None)
            continue
        siblings = children[parent]
        if token not in siblings:
            # If the drafter gives no log-probabilities, each child is taken to be half as likely as
            # its previous sibling.
            logprob = -math.log(2) * (1 + len(siblings)) if stated is None else stated[index]
            siblings[token] = len(tokens)
            tokens.append(token)
            parents.append(parent)
            logprobs.append(max(-1e4, min(logprob, 0)) if logprob < math.inf else -1e4)
            children.append({})
        rows.append(siblings[token])
    return tokens, parents, logprobs


def _draft_fields(draft: Any) -> tuple[list[int], list[int], list[float] | None]:
    if not hasattr(draft, "tokens") or not hasattr(draft, "parents"):
        raise TypeError(f"propose must give a Draft or a Tree, got {type(draft).__name__}")
    given: tuple[Any, ...] = draft.tokens, draft.parents, getattr(draft, "logprobs", None)
    tokens, parents, logprobs = (
        each.tolist() if hasattr(each, "tolist") else each for each in given
    )
    sizes = [len(each) for each in (tokens, parents, logprobs) if each is not None]
    if min(sizes) < max(sizes):
        raise ValueError(f"a draft's fields must have one entry a row, got lengths {sizes}")
    return tokens, parents, logprobs
