"""The `Speculator`'s sources that work on the device, and the adapter for a `BatchDrafter`."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode import _devices
from treespec.decode._protocols import BatchDrafter, Output, Prefill, State
from treespec.decode._request import Request
from treespec.decode._slots import Slots
from treespec.planning._account import Account
from treespec.speculation._draftings import Trees
from treespec.speculation._sizing import MAX_TREE_WIDTH
from treespec.speculation._tree_source import TreeSource


class Drafts(TreeSource):
    """A source that also reads the target's prefills and passes. This base class drafts nothing."""

    is_idempotent = True  # whether `commit` may be repeated

    def __init__(self, slots: Slots, account: Account | None = None, name: str = "drafter") -> None:
        super().__init__(len(slots), account or Account(), name)
        self.slots, self.workspace = slots, slots.workspace
        self.serve(type(self) is not Drafts)

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        """Called when those slots get new requests, which already have their first tokens."""

    def reserve(self, width: int) -> None:
        """Makes room to commit trees of that width, outside any graph."""

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        """Updates the drafter on the device, inside the step's graph and before `state`
        advances.
        """

    def memory(self, indices: slice) -> Any:
        """Returns the drafter's cache for the slots `indices`, for reuse as a later
        `Prefill.memory`.
        """


class DraftsMaker:
    """One of treespec's own drafters, which makes its `Drafts` itself and needs no adapter."""

    layers: tuple[int, ...]  # as `BatchDrafter.layers`

    def drafts(self, slots: Slots) -> Drafts:
        raise NotImplementedError


class DeviceDrafts(Drafts):
    """Drafts for all slots at once, in a graph if the workspace has them."""

    def prepare(self, nodes: int, price: float) -> Hashable:
        """Does the host's part of a draft.

        Returns the Python values that `draft` depends on, which become part of its graph's key.
        """

    def draft(self, state: State, out: Tree) -> Tensor:
        """As `BatchDrafter.propose`."""
        raise NotImplementedError

    def propose(self, nodes: int, price: float) -> Trees | None:
        variant, state, width = self.prepare(nodes, price), self.slots.upload(), width_for(nodes)
        out = self.workspace.keep(
            ("candidates", width), lambda: Tree.empty(width, batch=len(self.slots), like=state.root)
        )

        def draft() -> list[Tensor]:
            logprobs = self.draft(state, out)
            return [out.tokens, out.parents, logprobs.float()]

        graphs = self.workspace.graphs
        found = graphs.run(("propose", width, variant), draft, lambda outputs: outputs[:2])
        self.is_steady = graphs.was_steady
        return Trees(*_devices.download(*found))


def width_for(nodes: int) -> int:
    return max(MAX_TREE_WIDTH, 1 + nodes)


def is_batch_drafter(drafter: object) -> TypeGuard[BatchDrafter]:
    """An object with a `start` method counts as a `Drafter`, whatever other methods it has."""
    methods = (getattr(drafter, name, None) for name in ("prefill", "propose", "commit"))
    return not hasattr(drafter, "start") and all(map(callable, methods))


def real_tokens(tokens: Tensor, mask: Tensor | None, length: int) -> Tensor:
    """Returns ``[B, length]`` booleans: which of the prompts' last cache slots are not padding."""
    if mask is None:
        return tokens.new_ones(len(tokens), length, dtype=torch.bool)
    real = mask.to(tokens.device) != 0
    return torch.nn.functional.pad(real, (length - mask.shape[1], 0), value=True)


class AdaptedDrafts(DeviceDrafts):
    """The adapter for a `BatchDrafter`. All slots must be filled at once."""

    is_idempotent = False

    def __init__(self, drafter: BatchDrafter, slots: Slots) -> None:
        super().__init__(slots)
        self.drafter = drafter

    def add(self, indices: slice, requests: list[Request], prefill: Prefill) -> None:
        device = self.workspace.device
        mask = None if prefill.mask is None else prefill.mask.to(device)
        self.state = replace(self.slots.upload(), padding_mask=mask)
        if self.slots.remaining.any():
            self.drafter.prefill(prefill.tokens.to(device), prefill.output, self.state)

    def draft(self, state: State, out: Tree) -> Tensor:
        logprobs = self.drafter.propose(self.state, out=out)
        if not isinstance(logprobs, Tensor) or logprobs.shape != out.tokens.shape:
            raise ValueError(
                f"propose must return a tensor of shape {tuple(out.tokens.shape)}, with each "
                f"row's log-probability, got {getattr(logprobs, 'shape', type(logprobs).__name__)}"
            )
        return logprobs.detach()

    def commit(self, tree: Tree, accepted: Accepted, output: Output, state: State) -> None:
        self.drafter.commit(tree, accepted, output, self.state)
