"""One call: the prefill, the loop, and the cache's way back."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from treespec.decode import _cuda_graph
from treespec.decode._devices import HOST, state_device
from treespec.decode._drafts import ManagedDrafter, is_batch_drafter
from treespec.decode._graphs import warn_without_graphs
from treespec.decode._loop import Loop
from treespec.decode._protocols import Output, State
from treespec.decode._sizing import FixedSize, TimedSize, UntimedSize
from treespec.decode._stats import Stopwatch
from treespec.decode._texts import Texts
from treespec.drafters._drafters import SuffixLookup
from treespec.heads._memory import remember
from treespec.hf._chain_target import ChainTarget
from treespec.hf._draft_model import BatchModelDrafter, ModelDrafter
from treespec.hf._heads import HeadDrafter
from treespec.hf._hooks import has_request_hooks
from treespec.hf._method import Method, method_for_model, method_for_step
from treespec.hf._obstacles import rope_switches, tokens_with_drafts
from treespec.hf._options import Options
from treespec.hf._plain import PlainSteps
from treespec.hf._records import record_of
from treespec.hf._rounding import width_may_change_text
from treespec.hf._row_inputs import read_row_inputs
from treespec.hf._tree_target import TreeTarget
from treespec.modeling import _transformers
from treespec.modeling._attention import TreeAttention
from treespec.modeling._cpu import CpuLayers
from treespec.modeling._models import UNBOUNDED, device_of, is_on_one_device, weights_in_pass
from treespec.modeling._prompt import prompt_attention
from treespec.modeling._snapshot import undone_on_error
from treespec.planning._timing import CostCurve, FixedCurve

# The rows at which arithmetic takes as long as reading half-precision weights.
CPU_RIDGE, ACCELERATOR_RIDGE = 8, 128


@dataclass(frozen=True)
class Stretch:
    """Tokens that are verified in one way. Most calls have a single one."""

    method: Method
    tokens: int = UNBOUNDED


def decode(
    steps: PlainSteps, max_length: int, make_texts: Callable[[bool], Texts], options: Options
) -> Texts:
    """`make_texts` takes whether the requests must move in lockstep.

    Whatever happens, the caller's cache is left usable.
    """
    return _Call(steps, max_length, options).decode(make_texts)


class _Call:
    def __init__(self, steps: PlainSteps, max_length: int, options: Options) -> None:
        self.steps, self.max_length, self.options = steps, max_length, options
        self.model, self.record, self.prompts = steps.model, record_of(steps.model), steps.text
        self.device = state_device(device_of(self.model)) if is_on_one_device(self.model) else HOST
        self.goes_back = _transformers.is_callers(steps.cache) or (
            steps.config.return_dict_in_generate and not steps.uncached
        )
        self.best, self.kernels = method_for_model(steps, options.row_hooks), CpuLayers(self.model)
        if self.best.name == "plain":  # A head would run the model's layers, and fire their hooks.
            self.options = options = replace(options, drafter=SuffixLookup())
        else:
            steps.kernels = self.kernels
        self.head = options.drafter if isinstance(options.drafter, HeadDrafter) else None
        if is_batch_drafter(options.drafter):
            steps.layers = tuple(options.drafter.layers)

    def decode(self, make_texts: Callable[[bool], Texts]) -> Texts:
        steps, stats = self.steps, self.options.stats
        watch, stats.method, stats.reason = Stopwatch(stats), "", ""
        if steps.uncached and self.best.name != "plain":
            steps.lend_cache()
        is_ours = self.kernels and self.best.attention is TreeAttention
        callers = steps.cache if _transformers.is_callers(steps.cache) else None
        with undone_on_error(callers), prompt_attention() if is_ours else nullcontext():
            outputs = [steps.prefill()]  # It may hold hidden states for the whole prompt.
        stretch = self._next_stretch()
        is_simple = stretch.method.name == "tree" and stretch.tokens == UNBOUNDED
        self.texts = texts = make_texts(not is_simple or self._straddles_a_switch())
        self.captured = self._takes_graphs(stretch)
        self.state = state = self._first_state()
        target = self._target(stretch.method, int(state.past[0]) + 1)
        self.drafter = self._drafter(target)
        watch.lap("prefill")

        self.loop = loop = Loop(
            target,
            state,
            self.drafter,
            texts,
            self._sizing(stretch.method),
            captured=self.captured,
            on_graph_failure=self._on_graph_failure,
            agree=self.options.ranks.agree,
            watch=watch,
        )
        self._run(target, stretch, outputs)
        while texts.unfinished():
            read = steps.text.shape[1] - self.prompts.shape[1]
            steps.extend(state.root.new_tensor([text[read:-1] for text in texts.by_request]))
            stretch = self._next_stretch()
            target = self._target(stretch.method, loop.lengths[0])
            loop.switch(target, self._sizing(stretch.method))
            self._run(target, stretch, [])
        if self.goes_back and self.head is not None and steps.cache is not None:
            sequences, first = texts.sequences(self.prompts), loop.prefilled - self.prompts.shape[1]
            remember(steps.cache, self.head._head, self.drafter.memory(), sequences, first)
        return texts

    def _run(self, target: TreeTarget | ChainTarget, stretch: Stretch, first: list[Output]) -> None:
        """`first` has the prefill's output, if no token has been taken from it yet."""
        loop, is_level = self.loop, False
        try:
            target.take()
            if first:
                loop.start(self.prompts, first.pop(), self.goes_back and self.head is not None)
            loop.run(stretch.tokens)
            if self.goes_back or self.texts.unfinished():
                loop.catch_up()
                is_level = True
            target.give_back(loop.lengths, is_level=is_level)
        except BaseException:  # Not `finally`, since Ctrl-C may come while it is given back.
            target.give_back(loop.lengths, is_level=is_level)
            raise

    def _next_stretch(self) -> Stretch:
        steps, stats = self.steps, self.options.stats
        stretch, reason = Stretch(self.best), ""
        if self.best.name != "plain":
            tokens, reason = tokens_with_drafts(steps, self._tokens_to_read())
            if steps.uncached and reason:
                stretch = Stretch(Method("plain", f"use_cache=False, and {reason}"))
            elif tokens:
                method = method_for_step(steps, self.best)
                stretch = Stretch(method, UNBOUNDED if method.name == "plain" else tokens)
            else:
                stretch = Stretch(Method("plain", reason), 1)
        if stretch == Stretch(stretch.method) and stretch.method.name == "plain":
            if steps.uncached and not _transformers.is_callers(steps.cache):
                steps.drop_cache()
            message = f"treespec decodes {type(self.model).__name__} without drafts, as "
            if stretch.method.reason not in self.record.warned:
                self.record.warned.add(stretch.method.reason)
                warnings.warn(message + stretch.method.reason, RuntimeWarning, stacklevel=2)
        if stats.method in ("", "plain"):
            stats.method = stretch.method.name
        stats.reason = stretch.method.reason or reason or stats.reason
        return stretch

    def _tokens_to_read(self) -> int:
        """The model reads every new token but the last."""
        return max(0, self.max_length - self.steps.text.shape[1] - 1)

    def _straddles_a_switch(self) -> bool:
        """Then the furthest request decides the others' RoPE, even after it has stopped."""
        nearest = int(self.steps.last_positions().min()) + 1
        furthest = int(self.steps.last_positions().max()) + 1
        return any(nearest < switch <= furthest for _, switch in rope_switches(self.model))

    def _first_state(self) -> State:
        """That of the prompts' last tokens. A prompt of embeddings has none."""
        steps, device, batch = self.steps, self.device, len(self.prompts)
        last = torch.nn.functional.pad(self.prompts, (1, 0))[:, -1], steps.last_positions()
        root, position = (each.to(device, torch.long, copy=True) for each in last)
        rest = [steps.slots() - 1] * batch, self.texts.remaining(), self.options.seeds
        past, remaining, seed = map(root.new_tensor, rest)
        mask = None if steps.mask is None else steps.mask.to(device)
        return State(root, past, position, remaining, seed, mask)

    def _target(self, method: Method, length: int) -> TreeTarget | ChainTarget:
        steps = self.steps
        if method.attention is None:
            return ChainTarget(steps, length, drafts=method.name == "chain")
        return TreeTarget(
            self.model,
            steps.cache,
            length,
            read_row_inputs(steps),
            self.state,
            method.attention,
            captured=self.captured,
            layers=steps.layers,
        )

    def _drafter(self, target: TreeTarget | ChainTarget) -> Any:
        drafter = self.options.drafter
        if self.head is not None:
            borrowed = target.cache if isinstance(target, TreeTarget) else None
            return self.head._begin(self.steps, borrowed, self.options.shape, self.captured)
        # A subclass with a `start` of its own expects it to be called.
        if getattr(getattr(drafter, "start", None), "__func__", None) is ModelDrafter.start:
            return BatchModelDrafter(drafter, self.captured)
        return drafter

    def _sizing(self, method: Method) -> FixedSize:
        if method.name == "plain" or self.options.nodes is not None:
            return FixedSize(self.options.nodes or 0)
        if not width_may_change_text(self.model, method, self.kernels):
            kind = self.captured, method.name
            return TimedSize(self.record.curves.setdefault(kind, CostCurve()))
        curve = FixedCurve(CPU_RIDGE if device_of(self.model) == HOST else ACCELERATOR_RIDGE)
        drafter, weights = self.drafter, weights_in_pass(self.model)
        is_model = isinstance(drafter, ManagedDrafter)
        return UntimedSize(curve, lambda: drafter.weights_read() / weights if is_model else 0)

    def _takes_graphs(self, stretch: Stretch) -> bool:
        model, options = self.model, self.options
        if stretch.method.name != "tree" or stretch.tokens != UNBOUNDED:
            if options.cuda_graph:
                warn_without_graphs(options.stats.reason)
            return False
        wanted = options.cuda_graph
        if wanted is None:
            # A graph would skip a hook's Python, and a rank that fell back alone would hang others.
            on_cuda = model.device.type == "cuda" and not torch.version.hip
            is_alone = is_on_one_device(model) and not options.ranks.groups
            wanted = on_cuda and is_alone and not has_request_hooks(model)
        if not wanted or type(options.drafter) in self.record.without_graphs:
            return False
        if obstacle := _cuda_graph.CudaGraphs.obstacle(self.device):
            self._on_graph_failure(obstacle)
        return not obstacle

    def _on_graph_failure(self, reason: str) -> None:
        if "OutOfMemoryError" not in reason:  # The next call may have room.
            self.record.without_graphs.add(type(self.options.drafter))
        warn_without_graphs(reason)
