"""Running the parts of a step as graphs, and eagerly wherever a graph cannot be trusted."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treespec.core._tree import Tree
from treespec.decode import _cuda_graph
from treespec.decode._protocols import Output, State
from treespec.decode._step import Result, Shape, Step, advance

T = TypeVar("T")
aten = torch.ops.aten


def warn_without_graphs(reason: str) -> None:
    message = f"treespec decodes without CUDA graphs, as {reason}. cuda_graph=False silences this."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Graphs:
    """A part's first run at a shape is eager. Its second is captured, replayed, and compared with
    an eager run from the same state. After one failure everything is eager.
    """

    def __init__(self, step: Step, enabled: bool, on_failure: Callable[[str], None]) -> None:
        self._step, self.enabled, self._on_failure = step, enabled, on_failure
        self._seen: set[Hashable] = set()
        self._guarded: set[Hashable] = set()
        self.was_steady = True  # whether the last run took its usual time
        self.clear()

    def clear(self) -> None:
        """Call when a buffer has moved. A pool cannot outlive its graphs, so it goes too."""
        self._graphs: dict[Hashable, tuple[Callable[[], None], Any]] = {}
        self._backend: _cuda_graph.CudaGraphs | None = None

    def propose(self) -> None:
        step = self._step

        def drafts(_: None) -> list[Tensor]:
            return [step.candidates.tokens.clone(), step.candidates.parents.clone()]

        def rehearse() -> list[Tensor]:
            step.propose()
            return drafts(None)

        self._run("propose", None, step.propose, rehearse, drafts)

    def verify(self, shape: Shape) -> tuple[Tree, Output]:
        def verify() -> tuple[Tree, Output]:
            return self._step.verify(shape)

        def logits(verified: tuple[Tree, Output]) -> list[Tensor]:
            return [verified[1]._logits]

        return self._run("verify", shape, verify, lambda: logits(verify()), logits)

    def whole_step(self, shape: Shape) -> Result:
        step, before = self._step, None
        saved: list[tuple[Tensor, Tensor]] = []

        def rehearse() -> list[Tensor]:
            """All but the drafter's commit, which cannot be undone. Nor can it change the text."""
            nonlocal before
            before, after = _copy(step.state), _copy(step.state)
            overwritten = *_moving(step.state), *step.target.recurrent_states()
            saved[:] = [(each, each.clone()) for each in overwritten]
            result = step.accept(*step.verify(shape))
            step.target.commit(result.accepted, result.output, step.state)
            advance(after, result.accepted)
            expected = effects(result, after)
            undo()
            return expected

        def effects(result: Result, after: State = step.state) -> list[Tensor]:
            assert before is not None
            path = result.accepted.rows.clone(), result.accepted.tokens.clone()
            cached = step.target.written(before, shape.width)
            return [result.output._logits, *path, *_moving(after), *cached]

        def undo() -> None:
            for now, earlier in saved:
                now.copy_(earlier)

        return self._run("step", shape, lambda: step(shape), rehearse, effects, undo)

    def _run(
        self,
        part: str,
        shape: Shape | None,
        function: Callable[[], T],
        rehearse: Callable[[], list[Tensor]],
        effects: Callable[[T], list[Tensor]],
        undo: Callable[[], None] = lambda: None,
    ) -> T:
        """`rehearse` gives the `effects` that `function` must have, and leaves it still to run."""
        key = part, shape
        self.was_steady = not self.enabled or key in self._graphs
        if key in self._graphs:
            replay, result = self._graphs[key]
            replay()
            return result  # type: ignore[no-any-return]
        if not self.enabled or key not in self._seen:
            self._seen.add(key)
            return function()
        try:
            self._backend = self._backend or _cuda_graph.CudaGraphs(self._step.state.root.device)
            with self._backend.capture_stream():
                expected = rehearse()
                # The guard is slow, and what it finds does not depend on the shape.
                with nullcontext() if part in self._guarded else NoWaiting():  # type: ignore[no-untyped-call]
                    replay, captured = self._backend.capture(function)
            self._guarded.add(part)
            replay()
            if all(map(_agree, effects(captured), expected)):
                self._graphs[key] = replay, captured
                return captured
            reason = "a replay differed from the eager step"
        except Exception as error:  # An error of the step itself comes again below.
            reason = f"the capture failed ({type(error).__name__}: {error})"
        self.enabled = False
        self.clear()
        undo()
        eager = function()
        self._on_failure(reason)
        return eager


class NoWaiting(TorchDispatchMode):
    """Refuses what a graph cannot hold. CUDA would too, but it leaves torch half in a capture."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _waits(op, args, kwargs):
            raise RuntimeError(f"{op} waits for the device, or takes data from the host")
        return op(*args, **kwargs)


def _waits(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        if any(each is not None and each.dtype == torch.bool for each in args[1]):
            # With a single number as the value, it is a masked fill.
            return op.overloadpacket is aten.index or args[2].numel() > 1
    elif op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        return True
    copies = op.overloadpacket in (aten._to_copy, aten.copy_)
    tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
    kinds = {each.device.type for each in tensors if each.ndim or op is aten._to_copy.default}
    if copies and kwargs.get("device") is not None:
        kinds.add(kwargs["device"].type)
    return len(kinds) > 1 or (op is aten.lift_fresh.default and args[0].ndim > 0)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """The same kernels ran, but some of them add in no fixed order."""
    if not found.is_floating_point():
        return torch.equal(found, expected)
    found, expected, rounding = found.float(), expected.float(), torch.finfo(found.dtype).eps
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = (found - expected).masked_fill_(same, 0).norm()
    return bool(gap <= max(1e-4, 2 * rounding) * expected.nan_to_num(0, 0, 0).norm())


def _moving(state: State) -> list[Tensor]:
    return [state.root, state.past, state.position, state.remaining]


def _copy(state: State) -> State:
    root, past, position, remaining = (each.clone() for each in _moving(state))
    return replace(state, root=root, past=past, position=position, remaining=remaining)
