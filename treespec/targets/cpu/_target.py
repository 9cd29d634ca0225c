"""The `Target` of a `CpuModel`, whose trees take one call of C and patch nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._protocols import Output, State
from treespec.decode._rows import Rows
from treespec.decode._slots import Slots
from treespec.targets._attention import Attention
from treespec.targets._row_inputs import RowInputs
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._tree import TreeTarget


def tree_target(
    shortcuts: Shortcuts,
    attention: type[Attention],
    slots: Slots,
    source: Any,
    inputs: RowInputs,
    **options: Any,
) -> TreeTarget:
    """Returns a `CpuTarget` if the call can have one, and otherwise a `TreeTarget`."""
    is_whole = (
        shortcuts.cpu_model is not None
        and attention.packs
        and not (slots.workspace.captured or inputs.constants or inputs.by_request)
        and shortcuts.cpu_model.takes(source)
    )
    kind = CpuTarget if is_whole else TreeTarget
    return kind(shortcuts, attention, slots, source, inputs, **options)


class CpuTarget(TreeTarget):
    def _prepare_model(self, shortcuts: Shortcuts, inputs: RowInputs) -> None:
        assert shortcuts.cpu_model is not None
        self.cpu_model = shortcuts.cpu_model
        self._pass = self.cpu_model.pass_for(self.layers)
        self._states = [
            state.mT if kind == "conv_states" else state
            for at in self._pass.recurrent
            for kind in ("conv_states", "recurrent_states")
            for state in [self.recurrent[kind, at, 0]]
        ]
        # Recurrent layers round a row differently once the rows above it are in their state.
        self.rows_are_independent = not self.recurrent

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        if not self._pass.program.is_current():
            self._pass = self.cpu_model.pass_for(self.layers)
        whole, layout = self._pass, Rows(tree.sizes * (state.remaining > 0), tree.width, rows)
        positions = (self._slots_of(tree, state) + self.shifts[..., None]).clamp_(min=0)
        angles = whole.angles(self._as_model_input(positions, layout))
        layouts = {group: group.layout(tree, layout, state.past) for group in self.cache.groups}
        places = (self.cache.places[at] for at in whole.windows)
        caches = [(*group.layers[at][:2], layouts[group]) for group, at in places]
        tokens, trees = layout.pack(tree.tokens), (layout.starts, tree.parents)
        logits, *states = whole.run(
            rows, tokens, np.arange(rows), angles, caches, self._states, trees
        )
        commit: Callable[[Tensor], None] | None = whole.program.commit if self._states else None
        return Output(logits, tuple(states), layout, commit)
