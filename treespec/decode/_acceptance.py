"""The two ways to accept a path: choosing a token after every row, or walking down the tree."""

import numpy as np
import torch
from torch import Tensor

from treespec.core._accept import accept, accept_greedy
from treespec.core._accepted import Accepted
from treespec.core._masks import attention_mask
from treespec.core._tree import Tree
from treespec.core._truncate import truncate
from treespec.decode import _devices
from treespec.decode._card_memory import no_capture
from treespec.decode._chains import paths_on_host
from treespec.decode._grammar import masked, stack_masks
from treespec.decode._protocols import Integers, Output, State
from treespec.decode._request import Group, Request, Rule, within_grammars
from treespec.decode._sampling import NO_TOKEN, Mode, Sampler, argmax, argmax_of_allowed, mode_of
from treespec.decode._slots import Slots

NO_DISTRIBUTION = "the model's scores for a token hold NaN or inf, or rule out every token"


class EveryRow:
    """Accepts paths by choosing a token after every row of the trees at once.

    It supports the settings in `Sampling`, and grammars, but no other logits processor. The device
    does the work without waiting for the host, so a CUDA graph can capture it.
    """

    def __init__(self, sampler: Sampler, slots: Slots) -> None:
        self.sampler, self.slots, self.mode = sampler, slots, mode_of(slots.running)
        # For each request under `Rule.TORCH`: its slot, its generator, and the generator's state
        # after 0, 1, 2, ... draws.
        self._draws: list[tuple[int, torch.Generator, list[Tensor]]] = []

    @property
    def is_greedy(self) -> bool:
        return self.mode.rules == {Rule.GREEDY} and not (self.mode.penalty or self.mode.grammar)

    def draw_noise(self, tree: Tree, rows: int, vocabulary: int) -> None:
        """Draws the noise for the requests under `Rule.TORCH` ahead of the pass.

        Each depth of a request's tree gets one ``[V]`` vector, in the order in which plain decoding
        would draw them for the next tokens. `emit` undoes the draws that went unused.
        """
        if Rule.TORCH not in self.mode.rules:
            return
        workspace, firsts, line = self.slots.workspace, np.zeros(len(self.slots), np.int64), 0
        self._noise = workspace.buffer(("noise", rows), (rows, vocabulary), torch.float32)
        depths, self._draws = (1 + tree.depths.max(1)).tolist(), []
        for request in self.slots.running:
            if request.sampling.rule == Rule.TORCH:
                generator = request.sampling.generator or _default_generator(self._noise.device)
                with no_capture:
                    states, firsts[request.slot] = [generator.get_state()], line
                    for depth_noise in self._noise[line : line + depths[request.slot]]:
                        depth_noise.exponential_(generator=generator)
                        states.append(generator.get_state())
                self._draws.append((request.slot, generator, states))
                line += depths[request.slot]
        self._noise_starts = workspace.upload("first noise", firsts)

    def lay_masks(self, tree: Tree, rows: int, starts: Integers, vocabulary: int) -> None:
        """Uploads a token mask for each row: what its request's grammar allows after its path."""
        if not self.mode.grammar:
            return
        masks: list[bytes | None] = [None] * rows
        for request in self.slots.running:
            if request.grammar is not None:
                at, states = request.slot, [request.grammar.state_after(request.tokens)]
                for row in range(1, int(tree.sizes[at])):
                    states.append(states[tree.parents[at, row]].after(int(tree.tokens[at, row])))
                masks[starts[at] : starts[at] + len(states)] = [each.mask for each in states]
        self._masks = self.slots.workspace.upload(("masks", rows), stack_masks(masks, vocabulary))

    def accept(
        self, tree: Tree, output: Output, state: State, limit: Tensor
    ) -> tuple[Accepted, Tensor]:
        """Returns the accepted paths, of at most `limit` tokens each, and a ``[B]`` flag for the
        requests that failed because no token could be chosen.
        """
        logits, rows, device = output._logits, output._layout(), state.root.device
        if not self.is_greedy:
            accepted = accept(tree, rows.unpack(self._choose(tree, output)))
        elif rows.is_packed or logits.device != device:
            # Unpack and copy the chosen tokens, which are far smaller than the logits.
            accepted = accept(tree, rows.unpack(argmax(logits)).to(device))
        else:
            accepted = accept_greedy(tree, output.logits)
        failed = (accepted.tokens == NO_TOKEN).any(1)
        truncate(accepted, limit=limit.minimum(accepted.counts - failed.long()), out=accepted)
        return accepted, failed & (limit > 0)

    def _choose(self, tree: Tree, output: Output) -> Tensor:
        sampler, mode, scores, rows = self.sampler, self.mode, output._logits, output._layout()
        slots, depths = rows.requests, rows.pack(tree.depths)
        if mode.grammar:
            scores = masked(scores, self._masks)
        if mode.penalty:
            on_path, tokens = rows.pack(attention_mask(tree, dtype=torch.bool)), tree.tokens[slots]
            scores = sampler.penalised(scores, slots, tokens.where(on_path, tokens[:, :1]))
        chosen = torch.zeros_like(slots)
        if Rule.GREEDY in mode.rules:
            chosen = argmax_of_allowed(scores) if mode.grammar else argmax(scores)
        if Rule.SEEDED in mode.rules:
            drawn = sampler.seeded(scores, slots, depths)
            chosen = drawn.where(sampler.rules[slots] == int(Rule.SEEDED), chosen)
        if Rule.TORCH in mode.rules:
            noise = self._noise[
                (self._noise_starts[slots] + depths).clamp_(max=len(self._noise) - 1)
            ]
            drawn = sampler.by_noise(scores, slots, noise, mode)
            chosen = drawn.where(sampler.rules[slots] == int(Rule.TORCH), chosen)
        return chosen

    def emit(self, accepted: Accepted, failed: np.ndarray) -> list[int]:
        """As the function `emit`. It also ends the requests that `failed`."""
        counts = emit(self.slots.running, accepted)
        if failed.any():
            for request in (each for each in self.slots.running if failed[each.slot]):
                request.end("error", _why_no_token(request))
        if self.mode.penalty:
            emitted = np.arange(accepted.width) < np.array(counts)[:, None]
            self.sampler.note(emitted.nonzero()[0], accepted.tokens[emitted])
        for slot, generator, states in self._draws:
            with no_capture:
                # Rewind the generator past the unused draws, unless another thread has drawn since.
                if torch.equal(generator.get_state(), states[-1]):
                    generator.set_state(states[counts[slot]])
        return counts


def emit(requests: list[Request], accepted: Accepted) -> list[int]:
    """Appends each accepted path to its request, and returns how many tokens each slot took.

    A count is less than the path's length if a stopping criterion fired inside the path.
    """
    paths = accepted.tolist()
    counts = [0] * len(paths)
    for request in requests:
        if request.finish_reason or not (path := paths[request.slot]):
            continue
        if request.group is None:  # No tree has a row past the request's limit or an end token.
            request.tokens += path
            request.finish_reason, counts[request.slot] = request.reason_to_end(), len(path)
            continue
        for token in path:
            counts[request.slot] += request.finish_reason is None and request.append(token)
    return counts


def walk(
    sampler: Sampler, requests: list[Request], tree: Tree, logits: Tensor, starts: Integers
) -> Accepted:
    """Accepts paths by walking down the trees one depth at a time, and returns them on the host.

    Each request gets a token, and goes on if its tree has a child with that token. Only the visited
    rows are read, and any logits processor can be called. `tree` is on the host, and `starts` has
    each slot's first row in `logits`.
    """
    batch, width = tree.tokens.shape
    rows, tokens = np.full((2, batch, width), -1)
    at, mode = np.zeros(batch, np.int64), mode_of(requests)
    is_node = tree.parents < np.arange(width)
    for depth in range(width):
        together: dict[Group | tuple[Rule, bool], list[Request]] = {}
        for request in requests:
            group = request.group
            kind = request.sampling.rule, request.grammar is None
            key = group if group and group.needs_each_token else kind
            together.setdefault(key, []).append(request)
        for key, members in together.items():
            slots = np.array([each.slot for each in members])
            index = torch.from_numpy(starts[slots] + at[slots])
            row_logits = logits.index_select(0, index.to(logits.device))
            group = key if isinstance(key, Group) else None
            tokens[slots, depth] = _next_tokens(
                sampler, members, group, row_logits, slots, depth, mode
            )
        rows[:, depth] = np.where(tokens[:, depth] >= 0, at, -1)
        if depth + 1 == width:
            break
        is_next = is_node & (tree.parents == at[:, None]) & (tree.tokens == tokens[:, depth, None])
        at = is_next.argmax(1)
        children, requests = at.tolist(), []
        for key, members in together.items():
            going = [each for each in members if children[each.slot] and each.takes_rows]
            # A group goes deeper only if every member's tree has a child with the chosen token.
            requests += going if len(going) == len(members) or not isinstance(key, Group) else []
        if not requests:
            break
    return paths_on_host(rows, tokens, (rows >= 0).sum(1))


def _next_tokens(
    sampler: Sampler,
    requests: list[Request],
    group: Group | None,
    logits: Tensor,
    slots: Integers,
    depth: int,
    mode: Mode,
) -> list[int]:
    """Emits a token for each request, and returns the tokens, with -1 where a request failed."""
    rule, device = requests[0].sampling.rule, sampler.workspace.device
    scores = within_grammars(requests, logits) if group is None else group.process(requests, logits)
    if scores is None:
        return [-1] * len(requests)
    index, is_penalised = torch.from_numpy(slots).to(device), mode.penalty and group is None
    if is_penalised:
        scores = sampler.penalised(scores.to(device), index)
    if rule == Rule.GREEDY:
        has_grammar = any(each.grammar for each in requests)
        picked = argmax_of_allowed(scores) if has_grammar else argmax(scores)
    elif rule == Rule.SEEDED:
        picked = sampler.seeded(scores.to(device), index, depth)
    else:
        noise = _noise(requests, group, scores.shape[1])
        picked = sampler.by_noise(scores.to(device), index, noise.to(device), mode)
    (chosen,) = _devices.download(picked)
    is_valid = chosen != NO_TOKEN
    if is_penalised:
        sampler.note(slots[is_valid], chosen[is_valid])
    if not is_valid.all():
        failed = requests if group else [requests[at] for at in np.flatnonzero(~is_valid)]
        for request in failed:
            request.end("error", _why_no_token(request))
    if group is not None:
        emitted = [] if group.is_done else group.append(requests, chosen.tolist())
        return emitted or [-1] * len(requests)
    pairs = zip(requests, chosen.tolist(), strict=True)
    return [token if not each.finish_reason and each.append(token) else -1 for each, token in pairs]


def _why_no_token(request: Request) -> RuntimeError:
    error = request.grammar and request.grammar.state_after(request.tokens).error
    return RuntimeError(f"the grammar cannot go on: {error}" if error else NO_DISTRIBUTION)


def _noise(requests: list[Request], group: Group | None, vocabulary: int) -> Tensor:
    """Returns ``[requests, V]`` exponential noise for `Sampler.by_noise`.

    A group draws all of its noise in one call, as plain decoding does for a batch.
    """
    first = requests[0].sampling
    noise = torch.empty(len(requests), vocabulary, dtype=torch.float32, device=first.device)
    with no_capture:
        for its_noise, request in zip([noise] if group else noise, requests, strict=False):
            if request.noise is None or not request.noise.take(out=its_noise):
                its_noise.exponential_(generator=request.sampling.generator)
    return noise


def _default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
