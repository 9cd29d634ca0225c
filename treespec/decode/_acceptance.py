"""The two ways to accept a path: by the core alone, or token by token through processors."""

from typing import Protocol

import torch
from torch import Tensor

from treespec.core._accept import accept, accept_greedy
from treespec.core._accepted import Accepted
from treespec.core._sampling import accept_sampled
from treespec.core._tree import Tree
from treespec.core._truncate import truncate
from treespec.decode._devices import HOST
from treespec.decode._protocols import Output, State
from treespec.decode._texts import Group, Rules, Texts

NO_TOKEN = 2**32 - 1  # In no vocabulary, so a walk ends at it.


class Acceptance(Protocol):
    in_graph: bool  # whether `accept` can be captured

    def accept(self, tree: Tree, output: Output, state: State, out: Accepted) -> None:
        """Finds each request's path, cut at an end token or its limit."""

    def emit(self, accepted: Accepted) -> None:
        """Brings the texts up to date with the paths, now on the host."""


def acceptance_for(texts: Texts, state: State) -> Acceptance:
    rules = texts.rules
    needs_host = (
        texts.in_lockstep
        or rules.keeps_scores
        or rules.keeps_logits
        or (rules.sampled and not rules.seeded)
        or any(group.processors for group in texts.groups)
    )
    return HostAcceptance(texts) if needs_host else DeviceAcceptance(texts, state)


class DeviceAcceptance:
    """Greedy, or sampled by a seed. Stop strings and the like are checked after the step."""

    in_graph = True

    def __init__(self, texts: Texts, state: State) -> None:
        self.texts, self.rules = texts, texts.rules
        self.end_tokens = state.root.new_tensor(sorted(t for t in self.rules.end_tokens if t >= 0))

    def accept(self, tree: Tree, output: Output, state: State, out: Accepted) -> None:
        device, rows = state.root.device, output._rows
        if self.rules.sampled:
            _sample(tree, output.logits.to(device), state.seed, state.position, self.rules, out)
        elif output._logits.device != device or (rows is not None and rows.is_packed):
            # Far less to copy than the logits.
            accept(tree, output._by_request(_argmax(output._logits)).to(device), out=out)
        else:
            accept_greedy(tree, output.logits, out=out)
        truncate(out, end_tokens=self.end_tokens, limit=state.remaining, out=out)

    def emit(self, accepted: Accepted) -> None:
        for group, path in zip(self.texts.groups, accepted.tolist(), strict=True):
            for depth, token in enumerate(path):
                if not group.done:
                    group.append([token])
                    group.drafted += depth > 0


class HostAcceptance:
    """Calls the logits processors and torch's sampling as plain decoding does, depth by depth."""

    in_graph = False

    def __init__(self, texts: Texts) -> None:
        self.texts, self.rules = texts, texts.rules

    def accept(self, tree: Tree, output: Output, state: State, out: Accepted) -> None:
        logits, starts = output._flat_logits()
        chosen = torch.full((len(starts), tree.width), NO_TOKEN, device=HOST)
        trees, counts, depth = tree.to(chosen), [0] * len(starts), 0
        walking, rows = self.texts.unfinished() if state.remaining.any() else [], [0] * len(starts)
        while walking:
            for group in walking:
                own = torch.stack([logits[starts[at] + rows[at]] for at in group.requests])
                group.drafted += (len(own) - len(group.padding_members())) * (depth > 0)
                tokens = group.append(self._choose(group, own, state, depth))
                for at, token in zip(group.requests, tokens, strict=True):
                    chosen[at, rows[at]], counts[at] = token, depth + 1
            depth += 1
            # The core finds the children. A group goes on while each of its requests has one.
            rows = accept(trees, chosen).rows[:, depth].tolist() if depth < tree.width else []
            walking = [
                group
                for group in walking
                if rows and not group.done and all(rows[at] > 0 for at in group.requests)
            ]
        accept(tree, chosen.to(state.root.device), out=out)
        truncate(out, limit=state.root.new_tensor(counts), out=out)

    def emit(self, accepted: Accepted) -> None:
        """The processors needed each token at once."""

    def _choose(self, group: Group, logits: Tensor, state: State, depth: int) -> list[int]:
        """A token for each request, from a copy of its logits, ``[requests, V]``."""
        logits = logits.to(dtype=torch.float32, device=group.input_ids.device)
        scores, rules = group.processors(group.input_ids, logits), self.rules
        if not rules.sampled:
            tokens = _argmax(scores)
        elif not rules.seeded:
            tokens = torch.multinomial(scores.softmax(-1), 1, generator=group.generator)[:, 0]
        else:
            own = slice(group.requests[0], group.requests[-1] + 1)
            rows = scores.to(state.root.device)[:, None]
            lone = Tree.empty(1, batch=len(rows), like=rows)
            path = _sample(lone, rows, state.seed[own], state.position[own] + depth, rules, None)
            tokens = path.tokens[:, 0]
        if group.scores is not None:
            group.scores += (rules.warpers(group.input_ids, scores) if rules.warpers else scores,)
        if group.logits is not None:
            group.logits += (logits,)
        return list(tokens.tolist())


def _sample(
    tree: Tree, logits: Tensor, seed: Tensor, position: Tensor, rules: Rules, out: Accepted | None
) -> Accepted:
    bits = seed.view(torch.uint64)
    return accept_sampled(tree, logits, seed=bits, position=position, **rules.filters, out=out)


def _argmax(logits: Tensor) -> Tensor:
    """On the host, the core's scan is many times as fast as torch's."""
    if not logits.is_cpu or logits.ndim != 2:
        return logits.argmax(-1)
    lone = Tree.empty(1, batch=len(logits), like=logits)
    tokens: Tensor = accept_greedy(lone, logits[:, None]).tokens[:, 0]
    return tokens
