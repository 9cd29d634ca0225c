"""The shortcuts that one call may take through a model, given the `Verdict` on its code."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

from torch import nn

from treespec.cpu import _kernels
from treespec.targets import _transformers
from treespec.targets._attention import with_tree_attention
from treespec.targets._fingerprint import fingerprint
from treespec.targets._fused import fused_norm, fused_rotation
from treespec.targets._hooks import has_hooks, users_hooks
from treespec.targets._models import is_compiled
from treespec.targets._twin import Change, twin, with_globals
from treespec.targets._verdict import Verdict, verdict_on
from treespec.targets.cpu._model import CpuModel
from treespec.targets.cpu._operations import CpuOperations
from treespec.targets.recurrent._passes import STAND_INS


class Shortcuts:
    def __init__(self, model: nn.Module, verdict: Verdict | None = None) -> None:
        self.model, self.verdict = model, verdict or verdict_on(model)
        self.is_compiled = is_compiled(model)
        on_cpu = _kernels.is_available() and any(each.is_cpu for each in model.parameters())
        self.has_operations = on_cpu and self.verdict.spares_torch and not self.is_compiled
        self._is_stock_on_cpu = self.has_operations and self.verdict.is_stock

    @cached_property
    def fingerprint(self) -> Hashable:
        """Graphs, cached prefixes and an engine's batch serve only calls with an equal one."""
        return fingerprint(self.model, self.verdict)

    @cached_property
    def cpu_model(self) -> CpuModel | None:
        """Runs whole passes. Without it, a pass runs the model's own code."""
        return CpuModel.of(self.model) if self._is_stock_on_cpu else None

    @contextmanager
    def operations(self, *, attends: bool = False) -> Iterator[None]:
        """In this context the thread's operations use the CPU's kernels, if they may.

        A generator is closed once it is dropped, so the mode ends even if Ctrl-C skips the exit.
        """
        with CpuOperations(attends=attends) if self.has_operations else nullcontext():
            yield

    def forward(
        self, inputs: dict[str, Any], layers: Sequence[int] = (), *, attends: bool = True
    ) -> Any:
        """Runs a pass on the model's own cache, and returns the model's outputs.

        Of the hidden states, only those at `layers` need be there. Unless it `attends`, the model's
        own attention runs.
        """
        attends = attends and self.verdict.is_stock
        if attends and self.cpu_model and (outputs := self.cpu_model.forward(inputs, layers)):
            return outputs
        with self.operations(attends=attends):
            return self.model(**inputs)

    def has_independent_rows(self) -> bool:
        """Whether the kernels do all the arithmetic that could depend on a pass's other rows.

        A whole pass does. Of the models that run their own code, this is known of GPT-2.
        """
        model: Any = self.model
        return (
            self._is_stock_on_cpu
            and model.config.model_type == "gpt2"
            and not has_hooks(model)
            and all(
                type(each) is nn.Parameter and each.dtype == model.dtype and each.is_contiguous()
                for each in model.parameters()
            )
        )

    def for_trees(self, layers: Sequence[int], *, attends: bool, is_recurrent: bool = False) -> Any:
        """Returns the model, or a twin of it, to run trees through.

        With `attends` its layers use tree attention, and with `is_recurrent` a tree's recurrences.
        It will be asked for the hidden states at `layers`.
        """
        _transformers.install_output_hooks(self.model, wanted=bool(layers))
        changes: list[Change] = [with_tree_attention()] * attends
        on_card = next(self.model.parameters()).is_cuda and not self.is_compiled
        is_stock = self._is_stock_on_cpu or (on_card and self.verdict.is_stock)
        # A user's hook must be given the user's module, and not its twin.
        fuses = is_stock and not users_hooks(self.model)
        if fuses or is_recurrent:
            changes += [_with_stand_ins(fuses and not on_card, is_recurrent), *[fused_norm] * fuses]
        # The compiler cannot trace a tree's recurrences.
        return twin(self.model, *changes, compiles=not is_recurrent) if changes else self.model


def _with_stand_ins(rotates: bool, is_recurrent: bool) -> Change:
    @cache
    def forward_of(kind: Any) -> Callable[..., Any] | None:
        stand_ins = dict(STAND_INS) if is_recurrent else {}
        if rotates and kind.__module__ in sys.modules:
            stand_ins |= fused_rotation(vars(sys.modules[kind.__module__]))
        forward = with_globals(kind.forward, stand_ins)
        return None if forward is kind.forward else forward

    def change(module: Any) -> dict[str, Any]:
        # A `forward` of the module's own, such as a Hub kernel, must not be bypassed.
        is_plain = "forward" not in vars(module) or "_old_forward" in vars(module)
        forward = forward_of(module.__class__) if is_plain and "layer_idx" in vars(module) else None
        return {"forward": forward} if forward else {}

    return change
