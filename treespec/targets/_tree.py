"""A transformers model as a target that verifies trees, on treespec's own KV cache."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._protocols import UNBOUNDED, Booleans, Integers, Output, State
from treespec.decode._rows import Rows
from treespec.decode._slots import Slots
from treespec.speculation._sizing import MAX_TREE_WIDTH
from treespec.targets import _transformers
from treespec.targets._attention import Attention
from treespec.targets._cache import Loan, key_values_like
from treespec.targets._hooks import activated_on_every_row, activation_settings
from treespec.targets._models import device_of, position_limit, text_config
from treespec.targets._row_inputs import RowInputs, takes_positions
from treespec.targets._shortcuts import Shortcuts
from treespec.targets.recurrent._passes import recurrent_pass
from treespec.targets.recurrent._states import states_like


class TreeTarget:
    """The `Target` for trees. That protocol documents the methods."""

    branching = True

    def __init__(
        self,
        shortcuts: Shortcuts,
        attention: type[Attention],
        slots: Slots,
        source: Any,
        inputs: RowInputs,
        *,
        name: str = "target",
        layers: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        longest: int = UNBOUNDED,
    ) -> None:
        """Every request's cache must be laid out like `source`, and its inputs like `inputs`.

        `dtype` is the dtype that the model computes in. No text will have more than `longest`
        tokens.
        """
        model: Any = shortcuts.model
        self.model, self.layers, self.device = model, layers, device_of(model)
        self.workspace, self.name, batch = slots.workspace, name, len(slots)
        self.cache = key_values_like(model, source, self.workspace, name, batch)
        self.recurrent = states_like(source, self.workspace, name, batch)
        self.max_tokens = longest + MAX_TREE_WIDTH
        self.attention = attention(self.cache, dtype or model.dtype)
        self.packs = attention.packs
        self.attention.sources = _kv_sharing_sources(model, list(self.cache.places))
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.limit = position_limit(model)
        self._shifts = np.zeros((*inputs.shifts.shape[:-1], batch), np.int64)
        self._by_request = {each: np.zeros(batch, np.int64) for each in inputs.by_request}
        self._prepare_model(shortcuts, inputs)
        self.reported_length = 0  # the cache length that the model gets from `get_seq_length`
        # The prompts' length, if the slots will be handed back as one transformers cache. The slots
        # may then be rolled back to the shortest text, or to the prompts if the model has recurrent
        # states, so sliding windows must keep the keys for that.
        self.shared_start: int | None = None

    def _prepare_model(self, shortcuts: Shortcuts, inputs: RowInputs) -> None:
        model, self.operations = self.model, shortcuts.operations
        self.options = inputs.constants | _transformers.hidden_state_options(self.layers)
        self.options |= {_transformers.cache_keyword(model): self.attention}
        self.takes_positions, self.activations = takes_positions(model), activation_settings(model)
        self.scales_by_slot = any(
            getattr(each, "attn_temperature_tuning", False) for each in model.modules()
        )
        self.is_plain = all(type(p) is Parameter and not p.is_meta for p in model.parameters())
        self.forward = shortcuts.for_trees(
            self.layers, attends=self.packs, is_recurrent=bool(self.recurrent)
        )
        # Whether no bit of a row's logits depends on the other rows of its pass.
        self.rows_are_independent = self.packs and shortcuts.has_independent_rows()

    def admit(self, indices: slice, source: Any, length: int, inputs: RowInputs | None) -> Loan:
        assert inputs is not None
        self._shifts[..., indices] = inputs.shifts.cpu().numpy()
        self.shifts = self.workspace.upload((self.name, "shifts"), self._shifts)
        self._largest_shifts = self._shifts.reshape(-1, self._shifts.shape[-1]).max(0)
        self.by_request = {}
        for name, values in self._by_request.items():
            values[indices] = inputs.by_request[name].cpu().numpy()
            self.by_request[name] = self.workspace.upload((self.name, name), values)
        return Loan(
            source, length, inputs.mask, indices, self.cache, self.recurrent, self.max_tokens
        )

    def room(self, past: Integers, live: Booleans) -> int:
        """Returns how many rows fit before a position or a cache index reaches the model's limit.

        A position or index that has already reached the limit sets no bound.
        """
        ends = past[live].tolist() + (past + self._largest_shifts)[live].tolist()
        return self.limit - max([0, *(end for end in ends if end < self.limit)])

    def reach(self, past: Integers) -> Integers | None:
        left = [group.left_in_chunk(past) for group in self.cache.groups if group.chunked]
        return np.minimum.reduce(left) if left else None

    def reserve(self, past: Integers, live: Booleans, width: int) -> Hashable:
        # For a few slots, Python's `min` and `max` take a fraction of the time of NumPy's.
        floors: Integers | int = past
        if self.shared_start is not None:
            floors = self.shared_start if self.recurrent else min(past.tolist())
        for group in self.cache.groups:
            # Packing needs one more index, to which the filler rows write their keys.
            group.reserve(past + (width + self.packs), floors, self.max_tokens)
        self.reported_length = max(past[live].tolist())
        gaps = tuple((each.name, each.key_mask is None) for each in self.cache.groups)
        return gaps, self.attention.prepare(past, live, width, self.limit)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        layout = Rows(tree.sizes * (state.remaining > 0), tree.width, rows)
        slots, inputs = self._slots_of(tree, state), {"input_ids": tree.tokens}
        inputs |= {name: each[:, None].expand_as(slots) for name, each in self.by_request.items()}
        if self.takes_positions:
            inputs["position_ids"] = self._positions(slots)
        inputs = {name: self._as_model_input(each, layout) for name, each in inputs.items()}
        self.attention.length = self._length_to_report(slots, layout, state)
        recurrence: Any = nullcontext()
        if self.recurrent:
            is_captured = self.workspace.captured
            recurrence = recurrent_pass(self.recurrent, tree, layout, is_captured=is_captured)
        attention = self.attention.during(tree, layout, state.past)
        adapters = activated_on_every_row(self.activations)
        # Inference mode saves a few percent, but sharded and quantised weights may not work in it.
        mode = (
            torch.inference_mode if self.is_plain and not self.workspace.captured else nullcontext
        )
        with attention as mask, mode(), recurrence as commit_states, adapters, self.operations():
            outputs = self.forward(
                **inputs, **self.options, attention_mask=mask, use_cache=True, return_dict=True
            )
        hidden_states = tuple(outputs.hidden_states[at].flatten(0, 1) for at in self.layers)
        return Output(outputs.logits.flatten(0, 1), hidden_states, layout, commit_states)

    def _slots_of(self, tree: Tree, state: State) -> Tensor:
        """No row goes past the last position of plain decoding, which the model may not have."""
        return state.past[:, None] + torch.minimum(tree.depths, state.remaining[:, None] - 1)

    def _positions(self, slots: Tensor) -> Tensor:
        return (slots + self.shifts[..., None]).clamp_(min=0)

    def _as_model_input(self, values: Tensor, layout: Rows) -> Tensor:
        """Lays ``[..., B, N]`` values out for the model: as one sequence, if rows are packed."""
        if self.packs and values.ndim == 3:
            values = layout.pack(values.permute(1, 2, 0)).T[:, None]
        elif self.packs:
            values = layout.pack(values)[None]
        return values.contiguous().to(self.device)

    def _length_to_report(self, slots: Tensor, layout: Rows, state: State) -> Any:
        # Llama 4 adds each row's index to this length, and scales the row's query by the sum.
        if self.scales_by_slot:
            flat = self._as_model_input(slots, layout).flatten()
            return flat - torch.arange(len(flat), device=flat.device)
        # A graph would freeze a Python int and torch.compile would guard on it, so use a tensor.
        return state.past.max() if self.workspace.captured or self.packs else self.reported_length

    def commit(self, accepted: Accepted, output: Output, state: State, moves: bool = True) -> None:
        if moves and accepted.width > 1:
            for group in self.cache.groups:
                group.commit(accepted, state.past)
        if output._commit_states is not None:
            counts = accepted.counts
            last = accepted.rows.gather(1, (counts[:, None] - 1).clamp_(min=0))[:, 0]
            output._commit_states(last.where(counts > 0, -1))

    def discard(self, past: Integers) -> None:
        for group in self.cache.groups:
            group.clear_after(past)

    def recurrent_states(self) -> list[Tensor]:
        return list(self.recurrent.values())

    def written(self, state: State, width: int) -> list[Tensor]:
        keys = [each for group in self.cache.groups for each in group.written(state.past, width)]
        return keys + self.recurrent_states()


def _kv_sharing_sources(model: Any, cached: list[int]) -> dict[int, int]:
    """Maps each layer without a KV cache of its own to the layer whose cache it reads.

    That is the nearest earlier layer of the same type that has a cache.
    """
    kinds = getattr(text_config(model), "layer_types", None) or ()
    sources, last = {}, {}
    for layer, kind in enumerate(kinds):
        if layer in cached:
            last[kind] = layer
        elif kind in last:
            sources[layer] = last[kind]
    return sources
