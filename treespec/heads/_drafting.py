"""A head's work on one call."""

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._topology import Topology
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents
from treespec.decode._drafts import ManagedDrafter, real_tokens
from treespec.decode._growth import BEAM, Beam, Plan, Shaped
from treespec.decode._protocols import Output, State
from treespec.decode._sizing import WIDEST
from treespec.drafters._protocol import Drafter
from treespec.heads._context import Context
from treespec.heads._head import Head, Text
from treespec.heads._memory import Memory
from treespec.modeling._cache import BorrowedCache
from treespec.modeling._cpu import CpuLayers
from treespec.modeling._models import weights_in_pass

DEPTH = 7  # of a scored tree, where the head sets no limit
PROMPT_ROWS = 256  # in one pass


class HeadDrafting(ManagedDrafter):
    def __init__(
        self,
        head: Head,
        *,
        captured: bool,
        shape: Topology | None = None,
        lookup: Drafter | None = None,
        target: BorrowedCache | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.head, self.layers, self.lookup = head, head.reads, lookup
        self.captured, self.shape, self.target, self._earlier = captured, shape, target, memory
        self.depth = head.depth or DEPTH
        self.device, self.kernels = next(head.parameters()).device, CpuLayers(head)
        self.weights = weights_in_pass(head)
        self.nodes, self.level_cost, self.levels = WIDEST - 1, 0.0, 1

    def prefill(self, tokens: Tensor, output: Output, state: State) -> None:
        head, batch, states = self.head, len(tokens), output.hidden_states
        length = states[0].shape[1]
        self.shaped = None if self.shape is None else Shaped(self.shape, state.root.device)
        self.ends = state.past.clone()
        layers = [
            (k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)) for k, v in head.cached
        ]
        past = torch.zeros_like(state.root)
        if self._earlier is not None:
            layers, past, _ = self._earlier.up_to(state.past - length)
        self.context = Context(
            layers, head.windows, past, head.attention, captured=self.captured, target=self.target
        )
        self._earlier, self.last = None, torch.empty(0)

        # Each request's real tokens come first, so that the cache holds no padding.
        real = real_tokens(state, length).long()
        order, counts = real.argsort(dim=1, descending=True, stable=True), real.sum(1)
        # Embeddings in the prompt have no tokens.
        tokens = torch.nn.functional.pad(tokens.long(), (length - tokens.shape[1], 0))
        following = tokens.gather(1, order).roll(-1, 1)
        following.scatter_(1, (counts[:, None] - 1).clamp(min=0), state.root[:, None])
        self.context.reserve(length)
        for start in range(0, length, PROMPT_ROWS):
            own = slice(start, start + PROMPT_ROWS)
            width, first = order[:, own].shape[1], state.position - counts + start
            self.context.reserve(width)
            self._read(
                states, order[:, own], following[:, own], first, (counts - start).clamp(0, width)
            )

    def prepare(self, nodes: int, cost: float) -> bool:
        # The commit was a pass too.
        self.nodes, self.level_cost = nodes or self.nodes, cost / (1 + self.levels)
        return self.reserve(max(WIDEST, 1 + nodes))

    def weights_read(self) -> int:
        return self.weights * (1 + self.levels)  # The 1 counts the commit's forward pass.

    def reserve(self, rows: int) -> bool:
        """Makes room to commit that many rows, or to draft."""
        branches = BEAM * self.depth if self.shape is None else self.shape.width
        return self.context.reserve(max(rows, branches, self.head.scratch))

    def propose(self, state: State, *, out: Tree) -> Tensor:
        cost = None if self.captured else self.level_cost
        beam = Beam(self.nodes, self.depth, state.remaining > 0, cost)
        plan: Plan = self.shaped or beam
        with self.kernels():
            logprobs = self.head.propose(self.last, state, self.context, plan, out)
        self.levels = beam.levels
        return logprobs

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        path = slice(accepted.width if self.captured else max(1, int(accepted.counts.max())))
        rows, tokens = accepted.rows[:, path].clamp(min=0), accepted.tokens[:, path].clamp(min=0)
        self._read(output.hidden_states, rows, tokens, state.position, accepted.counts)
        self.ends.add_(accepted.counts)

    def _read(
        self,
        states: tuple[Tensor, ...],
        rows: Tensor,
        following: Tensor,
        first: Tensor,
        counts: Tensor,
    ) -> None:
        """Caches the first `counts` of those `rows` of the states, from the position `first` on."""
        width, device = rows.shape[1], self.device
        chosen = [each.take_along_dim(rows.to(each.device)[..., None], 1) for each in states]
        positions = first[:, None] + torch.arange(width, device=first.device)
        chain = Tree(following, chain_parents(counts, width))
        text = Text(
            [each.to(device) for each in chosen], following.to(device), positions.to(device), chain
        )
        with self.kernels():
            hidden = self.head.read(text, self.context)
        self.context.past.add_(counts)
        counts = counts.to(device)[:, None, None]
        last = hidden.take_along_dim((counts - 1).clamp(min=0), 1)
        if self.last.numel():
            self.last.copy_(last.where(counts > 0, self.last))
        else:
            self.last = last

    def memory(self) -> Memory:
        return Memory(self.context.layers(), self.context.past, self.ends)
