"""Drafting for an engine's running batch: trees of one width, for requests that come and go."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from treespec.core._accepted import Accepted
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.drafters._drafters import Merged
from treespec.drafters._protocol import Draft
from treespec.drafters._request import TOP_LOGITS

SHARING = "TREESPEC_LEARN_ACROSS_REQUESTS"
MAX_INDEXED = 2**15  # of a prompt's last tokens, as the whole batch waits while they are indexed


def learns_across_requests() -> bool:
    if (value := os.environ.get(SHARING) or "0") not in ("0", "1"):
        raise ValueError(f"{SHARING} must be 0 or 1, got {value!r}")
    return value == "1"


@dataclass
class _Request:
    drafting: Any
    counts: Counter[int]  # of each token
    length: int  # of the text that it knows
    root: int
    tree: Tree | None = None  # the last one proposed


class BatchDrafting:
    """Keeps a drafter's state for each of the engine's request objects, but never keeps one alive.

    The engine's text is the truth. A request whose text has changed in another way starts again.
    """

    def __init__(self, width: int, branching: bool, vocabulary: int) -> None:
        self.width, self.vocabulary = width, vocabulary
        chain = [[0] * depth for depth in range(1, max(2, width))]
        self.shape = None if branching else Topology.from_choices(chain)
        self.requests: WeakKeyDictionary[Any, _Request] = WeakKeyDictionary()
        self.clear()

    def clear(self) -> None:
        self.requests.clear()
        self.shared = Merged(self.shape) if learns_across_requests() else None

    def forget(self, is_gone: Callable[[Any], bool]) -> None:
        for key in list(filter(is_gone, self.requests)):
            del self.requests[key]

    def start(self, text: list[int]) -> Any:
        return (self.shared or Merged(self.shape)).start(text)

    def propose(
        self,
        keys: Sequence[Any],
        texts: Sequence[tuple[Sequence[int], Sequence[int]]],
        out: np.ndarray,
    ) -> None:
        """Writes tokens and parents to `out`, ``[2, B, width]``, given each prompt and output.

        Requests that are not among `keys` have left the batch, and are forgotten.
        """
        running = set(keys)
        self.forget(lambda key: key not in running)
        for key, (prompt, output), tokens, parents in zip(keys, texts, *out, strict=True):
            known = len(prompt) + len(output), (output or prompt)[-1]
            request = self.requests.get(key)
            if request is None or (request.length, request.root) != known:
                # An engine may stand an image in with numbers that are no tokens.
                tail = [*prompt[-MAX_INDEXED:], *output]
                text = [token for token in tail if 0 <= token < self.vocabulary]
                request = self.requests[key] = _Request(self.start(text), Counter(text), *known)
            tokens[:], parents[:] = self._filled(request.drafting.propose(self.width - 1), request)
            request.tree = Tree(tokens, parents)

    def _filled(self, draft: Draft, request: _Request) -> tuple[list[int], list[int]]:
        """The engine verifies spare rows anyway, so they guess the text's commonest tokens.

        Siblings must differ, or an engine's sampler would count a token's probability twice.
        """
        tokens, parents = list(draft.tokens), list(draft.parents)
        if self.shape is None and len(tokens) < self.width:
            taken = {token for token, parent in zip(tokens, parents, strict=True) if parent == 0}
            common = (token for token, _ in request.counts.most_common(self.width))
            tokens += [token for token in common if token not in taken][: self.width - len(tokens)]
            parents += [0] * (len(tokens) - len(parents))
        chain = range(len(tokens) - 1, self.width - 1)
        return tokens + [0] * len(chain), [*parents, *chain]

    def update(self, keys: Sequence[Any], emitted: list[list[int]], logits: Any) -> None:
        """Takes each request's new tokens, and the step's ``[B * width, V]`` torch logits."""
        top = logits.topk(min(TOP_LOGITS, logits.shape[-1]))
        values, names = (each.cpu().view(len(keys), self.width, -1) for each in top)
        for at, (key, tokens) in enumerate(zip(keys, emitted, strict=True)):
            request = self.requests[key]
            assert request.tree is not None
            if (path := _path_of(request.tree, tokens)) is None:
                del self.requests[key]
                continue
            request.drafting._update_from_top(request.tree, path, values[at], names[at])
            request.counts.update(tokens)
            request.length, request.root = request.length + len(tokens), tokens[-1]


def _path_of(tree: Tree, emitted: list[int]) -> Accepted | None:
    """The rows by which the engine came to these tokens. A simulated acceptance has none."""
    edges = list(zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True))
    rows = [0]
    for token in emitted[:-1]:
        try:
            rows.append(edges.index((rows[-1], token), 1))
        except ValueError:
            return None
    padding = [-1] * (tree.width - len(rows))
    return Accepted(rows + padding, emitted + padding, len(rows))
