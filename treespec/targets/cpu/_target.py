"""The `Target` of a `CpuModel`, whose trees take one call of C and patch nothing."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._protocols import Output, State
from treespec.decode._rows import Rows
from treespec.decode._slots import Slots
from treespec.targets._attention import Attention
from treespec.targets._cache import Loan
from treespec.targets._models import rope_switches
from treespec.targets._row_inputs import RowInputs
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._tree import TreeTarget
from treespec.targets.cpu._angles import Angles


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
        self._places = [self.cache.places[at] for at in self._pass.windows]
        self._unpacked: dict[int, Rows] = {}  # by width
        self._has_fixed_angles = inputs.shifts.ndim == 1 and not rope_switches(self.model)
        self._angles: Angles | None = None
        # Recurrent layers round a row differently once the rows above it are in their state.
        self.rows_are_independent = not self.recurrent

    def admit(self, indices: slice, source: Any, length: int, inputs: RowInputs | None) -> Loan:
        self._angles = None  # The frequencies may have been changed since the last request.
        return super().admit(indices, source, length, inputs)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        if not self._pass.program.is_current():
            self._pass, self._angles = self.cpu_model.pass_for(self.layers), None
        whole, layout = self._pass, self._rows_of(tree, state, rows)
        layouts = {group: group.layout(tree, layout, state.past) for group in self.cache.groups}
        caches = [(*group.layers[at][:2], layouts[group]) for group, at in self._places]
        tokens = layout.pack(tree.tokens) if layout.is_packed else tree.tokens
        angles = self._angles_of(tree, state, layout)
        trees = (layout.starts, tree.parents) if self._states else None
        logits, *states = whole.run(
            rows, tokens, np.arange(rows), angles, caches, self._states, trees
        )
        commit: Callable[[Tensor], None] | None = whole.program.commit if self._states else None
        return Output(logits, tuple(states), layout, commit)

    def _rows_of(self, tree: Tree, state: State, count: int) -> Rows:
        """Unless rows are packed, their layout depends only on the width, and so is kept."""
        rows = self._unpacked.get(tree.width)
        if rows is None or rows.count != count:
            rows = Rows(tree.sizes * (state.remaining > 0), tree.width, count)
            if not rows.is_packed:
                self._unpacked[tree.width] = rows
        return rows

    def _angles_of(self, tree: Tree, state: State, rows: Rows) -> dict[Hashable, Any]:
        if not self._has_fixed_angles:
            return self._pass.angles(
                self._as_model_input(self._positions(self._slots_of(tree, state)), rows)
            )
        roots = state.past.numpy() + self._shifts
        if self._angles is None or not self._angles.covers(roots, tree.width):
            self._angles = Angles(self._pass, roots, tree.width)
        return self._angles.of(roots, tree.depths.numpy(), rows)
