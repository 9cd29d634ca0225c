"""A trained head for an engine that keeps its tokens in a KV pool.

For each place in the pool, the head stores the features of the token that is there. So it can read
a request's text from the same places as the target's attention does, even after a chunked prefill,
a shared prefix or a retraction.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from treespec.core._topology import Topology
from treespec.decode._protocols import Integers, Output, Prefill
from treespec.decode._slots import Slots
from treespec.heads._drafting import HeadDrafts
from treespec.heads._trained import TrainedHead

# The head reads only a text's last READ_TOKENS tokens. When its cache passes MAX_TOKENS rows, it
# starts again from the last READ_TOKENS. This bounds both its memory and the time for which a new
# request holds up the batch.
READ_TOKENS, MAX_TOKENS = 2048, 3072
SCRATCH_ROWS = 384  # extra cache rows, for a draft or for a step's accepted path


class PooledHead:
    def __init__(self, head: TrainedHead) -> None:
        self.head = head
        # The target's layers whose hidden states the engine concatenates, in this order.
        self.layers = sorted(set(head.state_layers))

    def open(self, slots: Slots, shape: Topology | None) -> HeadDrafts:
        """Returns the head's `HeadDrafts`, with its whole cache allocated.

        The cache is allocated now so that the engine sizes its KV pool from the memory that is
        left.
        """
        self.drafts = HeadDrafts(self.head, slots, shape, None, projected=True)
        self.drafts.context.reserve(np.full(len(slots), MAX_TOKENS + SCRATCH_ROWS))
        return self.drafts

    def allocate(self, places: int) -> None:
        """Allocates the features on the host, as the KV pool has taken the device's memory."""
        dtype = self.head.fc.weight.dtype
        self.features = torch.empty(places, self.head.config.hidden_size, dtype=dtype, device="cpu")

    def store(self, states: Tensor, places: Tensor) -> None:
        """Stores the features of a prefill's tokens, at their `places` in the pool."""
        self._keep(self._project(states[: len(places)]), places)

    def _keep(self, features: Tensor, places: Tensor) -> None:
        self.features.index_copy_(0, places.long().cpu(), features.cpu())

    def is_full(self, slot: int) -> bool:
        return bool(self.drafts.slots.past[slot] > MAX_TOKENS)

    def read_text(self, slot: int, tail: Callable[[int], list[int]], places: Tensor | None) -> None:
        """Refills the slot's cache from the features. ``tail(n)`` is the text's last n tokens."""
        assert places is not None
        slots, indices = self.drafts.slots, slice(slot, slot + 1)
        features = self.features.index_select(0, places[-READ_TOKENS:].long().cpu())[None]
        if not len(places):  # An engine's warm-up request may have a root and no cached tokens.
            features = features.new_zeros(1, 1, features.shape[2])
        length = slots.past[slot] = features.shape[1]
        tokens, output = (
            torch.tensor([tail(length + 1)[:length]]),
            Output(features[:, :0], (features,)),
        )
        self.drafts.add(
            indices, [], Prefill(tokens, None, output, length, slots.position[indices] - 1)
        )

    def commit(self, states: Tensor, rows: Integers, places: Tensor) -> None:
        """Stores the features of a step's accepted rows.

        `rows`, ``[B, width]``, has each request's accepted path, padded with -1.
        """
        self.drafts.states = (features := self._project(states),)
        # The engine moves an accepted path's keys and values to the first places of its tree, so
        # the features go to those places too.
        requests, depths = np.nonzero(rows >= 0)
        firsts = requests * rows.shape[1]
        self._keep(features[firsts + rows[requests, depths]], places.cpu()[firsts + depths])

    def _project(self, states: Tensor) -> Tensor:
        if states.shape[1] != len(self.layers) * self.head.target_width:
            raise ValueError(
                f"the head reads the target's layers {self.layers}, but the engine gave "
                f"{states.shape[1] / self.head.target_width:g} hidden states for each token"
            )
        parts = states.to(self.head.fc.weight).chunk(len(self.layers), 1)
        return self.head.project(
            [parts[self.layers.index(each)] for each in self.head.state_layers]
        )
