"""One step. It reads no value on the host and moves no buffer, so that a graph can hold it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._prune import prune
from treespec.core._results import Pruned
from treespec.core._tree import Tree
from treespec.decode._acceptance import Acceptance
from treespec.decode._protocols import BatchDrafter, Output, State, Target


class Shape(NamedTuple):
    """All that a step's graph depends on."""

    width: int  # N: the most rows that one request has
    rows: int  # that go through the model, for the whole batch
    proposes: bool = False  # if not, the candidates are in place already


class Result(NamedTuple):
    tree: Tree
    output: Output
    accepted: Accepted


class Step:
    def __init__(
        self,
        target: Target,
        drafter: BatchDrafter | None,
        acceptance: Acceptance,
        state: State,
        width: int,
    ) -> None:
        """`width` is that of the candidates. Without a `drafter`, the host fills them."""
        self.target, self.drafter, self.acceptance, self.state = target, drafter, acceptance, state
        batch = len(state.root)
        self.candidates = Tree.empty(width, batch=batch, like=state.root)
        self.logprobs = state.root.new_zeros(batch, width, dtype=torch.float32)
        self.budget = torch.zeros_like(state.root)  # each request's nodes
        self._buffers: dict[int, tuple[Pruned, Accepted]] = {}  # by width

    def __call__(self, shape: Shape) -> Result:
        result = self.accept(*self.verify(shape))
        self.commit(result)
        return result

    def propose(self) -> None:
        assert self.drafter is not None
        logprobs = self.drafter.propose(self.state, out=self.candidates)
        if not isinstance(logprobs, Tensor) or logprobs.shape != self.logprobs.shape:
            raise ValueError(
                f"propose must return a tensor of shape {tuple(self.logprobs.shape)}, with each "
                f"row's log-probability, got {getattr(logprobs, 'shape', type(logprobs).__name__)}"
            )
        self.logprobs.copy_(logprobs).clamp_(max=0)

    def verify(self, shape: Shape) -> tuple[Tree, Output]:
        if shape.proposes:
            self.propose()
        kept, _ = self._buffers_for(shape.width)
        prune(self.candidates, self.logprobs, nodes=shape.width - 1, budget=self.budget, out=kept)
        # Whatever a drafter wrote, the root is the true one, and the model can embed every token.
        kept.tree.tokens.clamp_(0, self.target.vocabulary - 1)[:, 0] = self.state.root
        return kept.tree, self.target.verify(kept.tree, self.state, shape.rows)

    def accept(self, tree: Tree, output: Output) -> Result:
        """The accepted paths, cut at an end token or the limit.

        A mask does not hide a NaN from the other rows. So if a pass with drafts has one, all paths
        are empty, and the step must be taken again without drafts.
        """
        (_, accepted), state = self._buffers_for(tree.width), self.state
        if tree.width > 1:
            is_sound = ~output._has_nan().to(state.root.device)
            state = replace(state, remaining=state.remaining * is_sound)
        self.acceptance.accept(tree, output, state, accepted)
        return Result(tree, output, accepted)

    def commit(self, result: Result) -> None:
        self.target.commit(result.accepted, result.output, self.state)
        if self.drafter is not None:
            self.drafter.commit(result.tree, result.accepted, result.output, self.state)
        advance(self.state, result.accepted)

    def _buffers_for(self, width: int) -> tuple[Pruned, Accepted]:
        if width not in self._buffers:
            like, batch = self.state.root, len(self.state.root)
            kept = Pruned(Tree.empty(width, batch=batch, like=like), like.new_empty(batch, width))
            self._buffers[width] = kept, Accepted.empty(width, batch=batch, like=like)
        return self._buffers[width]


def advance(state: State, accepted: Accepted) -> None:
    counts = accepted.counts
    last = accepted.tokens.gather(1, (counts[:, None] - 1).clamp_(min=0))[:, 0]
    state.root.copy_(torch.where(counts > 0, last, state.root))
    state.past.add_(counts)
    state.position.add_(counts)
    state.remaining.sub_(counts)
