"""A trained head beside an engine that keeps its tokens in a KV pool.

For each place in the pool it keeps the features of the token there. So whatever the engine does
with a request, be it a prefill in chunks, a shared prefix or a retraction, the head can read its
text from the same places as the target's attention does.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from treespec.core._topology import Topology
from treespec.decode._protocols import Integers, Output, Prefill
from treespec.decode._slots import Slots
from treespec.heads._drafting import HeadDrafts
from treespec.heads._trained import Trained

# The head reads a text's last tokens, and again when its cache is full. That bounds both its memory
# and the time for which a new request holds up the batch.
READ_TOKENS, MOST_TOKENS = 2048, 3072
SCRATCH_ROWS = 384  # for a draft, or a step's path


class PooledHead:
    def __init__(self, head: Trained) -> None:
        self.head = head
        self.layers = sorted(set(head.reads))  # whose hidden states the engine gives side by side

    def open(self, slots: Slots, shape: Topology | None) -> HeadDrafts:
        """Takes all of the head's cache at once, so that the engine sizes its pool around it."""
        self.drafts = HeadDrafts(self.head, slots, shape, None, projected=True)
        self.drafts.context.reserve(np.full(len(slots), MOST_TOKENS + SCRATCH_ROWS))
        return self.drafts

    def allocate(self, places: int) -> None:
        """On the host, as the pool has taken the device's memory."""
        dtype = self.head.fc.weight.dtype
        self.features = torch.empty(places, self.head.config.hidden_size, dtype=dtype, device="cpu")

    def store(self, states: Tensor, places: Tensor) -> None:
        """Takes in the tokens of a prefill."""
        self._keep(self._project(states[: len(places)]), places)

    def _keep(self, features: Tensor, places: Tensor) -> None:
        self.features.index_copy_(0, places.long().cpu(), features.cpu())

    def is_full(self, slot: int) -> bool:
        return bool(self.drafts.slots.past[slot] > MOST_TOKENS)

    def read_text(self, slot: int, tail: Callable[[int], list[int]], places: Tensor | None) -> None:
        """Fills the slot's cache anew. `tail` gives that many of the text's last tokens."""
        assert places is not None
        slots, own = self.drafts.slots, slice(slot, slot + 1)
        features = self.features.index_select(0, places[-READ_TOKENS:].long().cpu())[None]
        if not len(places):  # An engine may warm up on a lone root.
            features = features.new_zeros(1, 1, features.shape[2])
        length = slots.past[slot] = features.shape[1]
        tokens, output = (
            torch.tensor([tail(length + 1)[:length]]),
            Output(features[:, :0], (features,)),
        )
        self.drafts.add(own, [], Prefill(tokens, None, output, length, slots.position[own] - 1))

    def commit(self, states: Tensor, rows: Integers, places: Tensor) -> None:
        """Takes in a step. `rows`, ``[B, width]``, are the paths, and -1 after their ends."""
        self.drafts.states = (features := self._project(states),)
        # The engine moves a path's keys and values to its tree's first places.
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
        return self.head.project([parts[self.layers.index(each)] for each in self.head.reads])
