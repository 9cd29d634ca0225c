"""Bringing either kind of drafter's trees to the host, where each step is sized."""

import math
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from treespec.core._accepted import Accepted
from treespec.core._prune import prune
from treespec.core._tree import Tree
from treespec.decode._candidates import Candidates, merge
from treespec.decode._graphs import Graphs
from treespec.decode._protocols import BatchDrafter, Output, State
from treespec.decode._step import Result, Step
from treespec.decode._texts import Texts
from treespec.drafters._protocol import Drafter, Drafting
from treespec.drafters._request import TOP_LOGITS, Request


class Drafts(Protocol):
    def start(self, prompts: torch.Tensor, output: Output, state: State) -> None: ...

    def prepare(self, nodes: int, cost: float) -> None:
        """The host's work before every step, even one with no drafts."""

    def propose(self, nodes: int) -> Candidates: ...

    def learn(self, result: Result, accepted: Accepted, emitted: list[list[int]]) -> None:
        """`accepted` is on the host. Less than its paths may have been `emitted`."""


def is_batch_drafter(drafter: object) -> TypeGuard[BatchDrafter]:
    """One with `start` is a `Drafter`, whatever else it has."""
    methods = (getattr(drafter, name, None) for name in ("prefill", "propose", "commit"))
    return not hasattr(drafter, "start") and all(map(callable, methods))


def real_tokens(state: State, length: int) -> torch.Tensor:
    """``[B, length]``: which of the prompts' last slots are not padding."""
    if (mask := state.padding_mask) is None:
        return state.root.new_ones(len(state.root), length, dtype=torch.bool)
    return torch.nn.functional.pad(mask != 0, (length - mask.shape[1], 0), value=True)


def drafts_for(drafter: Any, step: Step, graphs: Graphs, texts: Texts) -> Drafts:
    if not is_batch_drafter(drafter):
        return RequestDrafts(drafter, step, graphs, texts)
    if isinstance(drafter, ManagedDrafter) and drafter.lookup is not None:
        return MergedDrafts(
            BatchDrafts(step, graphs), RequestDrafts(drafter.lookup, step, graphs, texts)
        )
    return BatchDrafts(step, graphs)


class ManagedDrafter:
    """A BatchDrafter of our own, which also gets a turn on the host, to grow its buffers."""

    lookup: Drafter | None = None  # whose guesses join its trees

    def prepare(self, nodes: int, cost: float) -> bool:
        """Comes before every step, with its budget, and the tokens that the last drafting's time
        was worth. Returns whether the graphs are now stale.
        """
        raise NotImplementedError

    def weights_read(self) -> int:
        """By its passes in the last step that drafted. Where no clock may count, this does."""
        raise NotImplementedError


class BatchDrafts:
    def __init__(self, step: Step, graphs: Graphs) -> None:
        assert step.drafter is not None
        self.drafter, self.step, self.graphs = step.drafter, step, graphs

    def start(self, prompts: torch.Tensor, output: Output, state: State) -> None:
        self.drafter.prefill(prompts.to(state.root.device), output, state)

    def prepare(self, nodes: int, cost: float) -> None:
        if isinstance(self.drafter, ManagedDrafter) and self.drafter.prepare(nodes, cost):
            self.graphs.clear()

    def propose(self, nodes: int) -> Candidates:
        self.graphs.propose()
        tree = self.step.candidates.to(np.empty(0))
        logprobs = self.step.logprobs.cpu().numpy().copy()
        # A token that no tree can hold becomes one that no model has, and so is dropped.
        tokens = np.where(tree.tokens >> 32 == 0, tree.tokens, 2**32 - 1)
        return Candidates(tokens, tree.parents.copy(), logprobs, np.zeros(tokens.shape, np.uint8))

    def learn(self, result: Result, accepted: Accepted, emitted: list[list[int]]) -> None:
        """The step has called `commit`."""


class RequestDrafts:
    """The adapter for a `Drafter`, which works on the host, one request at a time."""

    def __init__(self, drafter: Drafter, step: Step, graphs: Graphs, texts: Texts) -> None:
        self.drafter, self.step, self.graphs, self.texts = drafter, step, graphs, texts
        self.draftings: dict[int, Drafting] = {}  # by request

    def start(self, prompts: torch.Tensor, output: Output, state: State) -> None:
        rows, real = prompts.cpu(), real_tokens(state, prompts.shape[1]).cpu()
        for at in self.texts.live():
            prompt = self.texts.sources[at] + rows[at, real[at]].tolist()
            self.draftings[at] = self.drafter.start(prompt + self.texts.by_request[at])

    def prepare(self, nodes: int, cost: float) -> None:
        pass

    def propose(self, nodes: int) -> Candidates:
        batch, width = self.step.logprobs.shape
        found, padding = Candidates.roots(batch, width), self.texts.padding_requests()
        for at, remaining in enumerate(self.texts.remaining()):
            if remaining > 1 and at not in padding:
                rows = _read(self.draftings[at].propose(nodes), self.step.target.vocabulary, width)
                own = at, slice(len(rows[0]))
                found.tokens[own], found.parents[own], found.logprobs[own] = rows
        return found

    def learn(self, result: Result, accepted: Accepted, emitted: list[list[int]]) -> None:
        trees, (logits, starts) = result.tree.to(accepted.rows), result.output._flat_logits()
        top = None
        if not logits.is_cpu and any(type(each) is Request for each in self.draftings.values()):
            top = [each.cpu() for each in logits.topk(min(TOP_LOGITS, logits.shape[-1]))]
        for at, drafting in self.draftings.items():
            if not emitted[at]:
                continue
            size = int(trees.sizes[at])
            tree = Tree(trees.tokens[at, :size], trees.parents[at, :size])
            path = Accepted(accepted.rows[at, :size], accepted.tokens[at, :size], len(emitted[at]))
            own = slice(starts[at], starts[at] + size)
            if top is not None and type(drafting) is Request:
                drafting._update_from_top(tree, path, top[0][own], top[1][own])
            else:  # It may keep the logits, which a replay would overwrite.
                drafting.update(
                    tree, path, logits[own].clone() if self.graphs.enabled else logits[own]
                )


class MergedDrafts:
    def __init__(self, head: BatchDrafts, lookup: RequestDrafts) -> None:
        self.head, self.lookup = head, lookup

    def start(self, prompts: torch.Tensor, output: Output, state: State) -> None:
        self.head.start(prompts, output, state)
        self.lookup.start(prompts, output, state)

    def prepare(self, nodes: int, cost: float) -> None:
        """The head can win only the chance that the lookup leaves, so its time weighs more."""
        if nodes:
            self.found = found = self.lookup.propose(nodes)
            taken = (np.exp(found.logprobs) * (found.parents == 0))[:, 1:].sum(1)
            cost /= max(0.01, 1 - float(taken[self.lookup.texts.live()].min()))
        self.head.prepare(nodes, cost)

    def propose(self, nodes: int) -> Candidates:
        return merge(self.head.propose(nodes), self.found)

    def learn(self, result: Result, accepted: Accepted, emitted: list[list[int]]) -> None:
        self.lookup.learn(result, accepted, emitted)


def _read(draft: Any, vocabulary: int, width: int) -> tuple[Any, Any, Any]:
    """A draft's tokens, parents and log-probabilities, as a tree of at most `width` rows.

    Siblings with one token become one row. A token that the model lacks goes, with all below it.
    """
    given_tokens, given_parents, stated = _fields(draft)
    tokens, parents, logprobs = [0], [0], [0.0]
    children: list[dict[int, int]] = [{}]  # by token
    rows: list[int | None] = [0]  # for each of the draft's
    for index in range(1, len(given_tokens)):
        token, above = given_tokens[index], given_parents[index]
        if not 0 <= above <= index:
            raise ValueError(f"a draft's row {index} needs an earlier parent, got {above}")
        parent = rows[above] if above < index else None
        if parent is None or not 0 <= token < vocabulary:
            rows.append(None)
            continue
        siblings = children[parent]
        if token not in siblings:
            # With no word from the drafter, each child is half as likely as the one before.
            logprob = -math.log(2) * (1 + len(siblings)) if stated is None else stated[index]
            siblings[token] = len(tokens)
            tokens.append(token)
            parents.append(parent)
            logprobs.append(max(-1e4, min(logprob, 0)) if logprob < math.inf else -1e4)
            children.append({})
        rows.append(siblings[token])
    if len(tokens) <= width:
        return tokens, parents, logprobs
    most = 2**16  # rows in a tree
    tree, kept = prune(Tree(tokens[:most], parents[:most]), logprobs[:most], nodes=width - 1)
    return tree.tokens, tree.parents, np.take(logprobs, kept)


def _fields(draft: Any) -> tuple[list[int], list[int], list[float] | None]:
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
