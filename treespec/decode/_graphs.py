"""Running parts of a step as CUDA graphs, or eagerly if a graph fails or gives a wrong result."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treespec.decode._card_memory import no_capture
from treespec.decode._cuda_graph import GraphPool

T = TypeVar("T")
Key = tuple[Hashable, ...]  # a part's name, and then all Python values that its kernels depend on
aten = torch.ops.aten


def warn_without_graphs(reason: str) -> None:
    message = f"treespec decodes without CUDA graphs, as {reason}. cuda_graph=False silences this."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Graphs:
    """The CUDA graphs of one workspace, by key.

    A part of a step is captured when its key is first seen, and its first replay is checked against
    an eager run. After any failure, everything runs eagerly.
    """

    def __init__(self, pool: GraphPool | None) -> None:
        self.pool = pool  # None if everything runs eagerly
        self.failure: type[Exception] | None = None
        # False if the last run included a warm-up or a capture, so that its time is not typical.
        self.was_steady = True
        self._graphs: dict[Key, tuple[Callable[[], None], Any]] = {}
        self._warm: set[Key] = set()
        self._guarded: set[Hashable] = set()

    def clear(self) -> None:
        if self._graphs:
            with no_capture:
                self._graphs = {}

    __del__ = clear

    def run(
        self,
        key: Key,
        function: Callable[[], T],
        effects: Callable[[T], Sequence[Tensor]],
        overwritten: Sequence[Tensor] = (),
        rehearsal: Callable[[], T] | None = None,
    ) -> T:
        """Runs `function`, through its graph if possible, and returns its result.

        `effects` picks from a result the tensors by which the first replay is compared with an
        eager run. That check runs `function` twice, so it must be idempotent, except for the
        tensors in `overwritten`, which are restored in between.

        If `function` is not idempotent, pass its idempotent part as `rehearsal`, and the check runs
        that part instead. The first call with a key is then eager, to warm up the rest too.
        """
        self.was_steady = self.pool is None or key in self._graphs
        if key in self._graphs:
            replay, result = self._graphs[key]
            replay()
            return result  # type: ignore[no-any-return]
        if self.pool is None:
            return function()
        if rehearsal is not None and key not in self._warm:
            self._warm.add(key)
            return function()
        saved = [(each, each.clone()) for each in overwritten]
        try:
            expected = [each.clone() for each in effects((rehearsal or function)())]
            _restore(saved)
            self._graphs[key] = self.pool.capture(
                # The guard is slow, and what it finds does not depend on shapes. So each part is
                # checked only once.
                function if key[0] in self._guarded else partial(_guarded, function)
            )
            self._guarded.add(key[0])
            self._graphs[key][0]()
            if all(map(_agree, effects(self._graphs[key][1]), expected)):
                return self._graphs[key][1]  # type: ignore[no-any-return]
            self.failure, reason = ArithmeticError, "a replay differed from the eager step"
        except Exception as error:  # If the step itself is at fault, the eager run raises again.
            self.failure = type(error)
            reason = f"the capture failed ({type(error).__name__}: {error})"
        self.clear()
        self.pool = None
        _restore(saved)
        result = function()
        warn_without_graphs(reason)
        return result


def _guarded(function: Callable[[], T]) -> T:
    with NoWaiting():  # type: ignore[no-untyped-call]
        return function()


def _restore(saved: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, earlier in saved:
        tensor.copy_(earlier)


class NoWaiting(TorchDispatchMode):
    """Raises on an operation that a graph cannot capture, such as one that waits for the device.

    CUDA would refuse the operation too, but its error leaves torch in the middle of a capture.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite operations such as `bool` and `to` arrive undecomposed.
        # One that also has a kernel of its own must keep it, as the graph records what runs here.
        if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            with self:
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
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
    """Whether a replay's tensor matches the eager run's.

    Floats may differ by rounding, because some kernels add their terms in no fixed order.
    """
    if not found.is_floating_point():
        return torch.equal(found, expected)
    found, expected, rounding = found.float(), expected.float(), torch.finfo(found.dtype).eps
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = (found - expected).masked_fill_(same, 0).norm()
    return bool(gap <= max(1e-4, 2 * rounding) * expected.nan_to_num(0, 0, 0).norm())
