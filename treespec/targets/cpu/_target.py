"""The `Target` of a `CpuModel`, whose trees take one call of C and patch nothing."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from treespec.core._tree import Tree
from treespec.decode._protocols import Booleans, Integers, Output, State
from treespec.decode._rows import Rows
from treespec.decode._slots import Slots
from treespec.targets._attention import Attention
from treespec.targets._cache import Loan
from treespec.targets._kv import LayerGroup
from treespec.targets._models import rope_switches
from treespec.targets._row_inputs import RowInputs
from treespec.targets._shortcuts import Shortcuts
from treespec.targets._tree import TreeTarget
from treespec.targets.cpu._angles import Angles
from treespec.targets.cpu._building import Pass
from treespec.targets.cpu._copy import FourBitCopy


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
    def __init__(
        self,
        shortcuts: Shortcuts,
        attention: type[Attention],
        slots: Slots,
        *others: Any,
        **options: Any,
    ) -> None:
        super().__init__(shortcuts, attention, slots, *others, **options)
        self._past = slots.past
        # A pass holds its copy's memory, and so must go when the copy does.
        self._copies: WeakKeyDictionary[FourBitCopy, Pass] = WeakKeyDictionary()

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
        self._angles: dict[bool, Angles] = {}  # by whether they serve drafts
        # Recurrent layers round a row differently once the rows above it are in their state.
        self.rows_are_independent = not self.recurrent

    def admit(self, indices: slice, source: Any, length: int, inputs: RowInputs | None) -> Loan:
        self._angles = {}  # The frequencies may have been changed since the last request.
        return super().admit(indices, source, length, inputs)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        if not self._pass.program.is_current():
            self._pass, self._angles = self.cpu_model.pass_for(self.layers), {}
        whole, layout = self._pass, self._rows_of(tree, state, rows)
        layouts = {group: group.layout(tree, layout, state.past) for group in self.cache.groups}
        tokens = layout.pack(tree.tokens) if layout.is_packed else tree.tokens
        angles = self._angles_of(tree, state, layout)
        trees = (layout.starts, tree.parents) if self._states else None
        logits, *states = whole.run(
            rows, tokens, np.arange(rows), angles, self._caches(layouts), self._states, trees
        )
        commit: Callable[[Tensor], None] | None = whole.program.commit if self._states else None
        return Output(logits, tuple(states), layout, commit)

    def draft(self, copy: FourBitCopy, tree: Tree, new: int, live: Booleans) -> Tensor:
        """Returns the copy's logits, ``[live.sum() * new, V]``, for the trees' last `new` rows.

        `tree` is on the host, and all its rows are real in the `live` slots. Its earlier rows must
        have been drafted since the last `verify`. The rows' keys and values go after the cached
        tokens, where no pass reads before it has written, and nothing else changes.
        """
        whole, past, width = self._copies.get(copy), self._past, tree.width
        if whole is None or not whole.program.is_current():
            model = self.cpu_model
            whole = self._copies[copy] = Pass(
                model.model, model.family, (), stand_ins=copy.matrices
            )
        self.reserve(past, live, width)
        # A recurrent layer needs the rows above a new one in the same pass.
        each = width if self._states else new
        starts = np.zeros(len(live) + 1, np.int64)
        np.add.accumulate(live * each, out=starts[1:])
        rows, count = (live, slice(width - each, None)), int(starts[-1])
        scored = np.arange(count)
        if each > new:
            scored = scored.reshape(-1, each)[:, -new:].flatten()
        layouts = {
            group: group.host_layout(tree, starts, past, each) for group in self.cache.groups
        }
        angles = self._draft_angles(whole, tree, rows)
        caches, trees = self._caches(layouts), (starts, tree.parents)
        return whole.run(count, tree.tokens[rows], scored, angles, caches, self._states, trees)[0]

    def _caches(self, layouts: dict[LayerGroup, Any]) -> list[tuple[Tensor, Tensor, Any]]:
        return [(*group.layers[at][:2], layouts[group]) for group, at in self._places]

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
        index = (rows.requests.numpy(), rows.offsets.numpy()) if rows.is_packed else ...
        return self._angles_ahead(self._pass, roots, tree.width).of(
            roots, tree.depths.numpy(), index
        )

    def _draft_angles(self, whole: Pass, tree: Tree, rows: Any) -> dict[Hashable, Any]:
        roots = self._past + self._shifts
        if self._has_fixed_angles:
            return self._angles_ahead(whole, roots, tree.width).of(roots, tree.depths, rows)
        positions = (roots[..., None] + tree.depths)[..., rows[0], rows[1]].clip(0)
        return whole.angles(torch.from_numpy(positions.reshape(*roots.shape[:-1], 1, -1)))

    def _angles_ahead(self, whole: Pass, roots: Integers, width: int) -> Angles:
        """Drafts have their own, so that they cannot change when the target's are computed."""
        is_draft = whole is not self._pass
        found = self._angles.get(is_draft)
        if found is None or not found.covers(roots, width):
            found = self._angles[is_draft] = Angles(whole, roots, width)
        return found
