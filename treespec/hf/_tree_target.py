"""A transformers model as a target for trees, over a cache that the loop has borrowed."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.decode._protocols import Output, State
from treespec.decode._rows import Rows
from treespec.decode._sizing import WIDEST
from treespec.hf._hooks import activated_on_every_row, activation_settings
from treespec.hf._row_inputs import RowInputs, takes_positions
from treespec.modeling import _transformers
from treespec.modeling._attention import Attention
from treespec.modeling._cache import borrow
from treespec.modeling._cpu import CpuLayers
from treespec.modeling._models import device_of, packages, position_limit, text_config
from treespec.modeling.recurrent._swapping import recurrent_pass, swappable

SPARE_SLOTS = 128
SPARE_SLOTS_CAPTURED = 1024  # Each time the cache grows, every graph must be captured again.


class TreeTarget:
    """See `Target`. Between `take` and `give_back`, the source cache is not to be used."""

    branching = True

    def __init__(
        self,
        model: Any,
        source: Any,
        length: int,
        inputs: RowInputs,
        state: State,
        attention: type[Attention],
        *,
        captured: bool = False,
        layers: Sequence[int] = (),
        dtype: torch.dtype | None = None,
    ) -> None:
        """`source` holds `length` tokens of each request. `dtype` is what the model computes in."""
        self.model, self.layers, self.device = model, layers, device_of(model)
        self.cache = cache = borrow(model, source, length, inputs.mask)
        self.attention = attention(cache, dtype or model.dtype, captured)
        self.packs, self.kernels = attention.packs, CpuLayers(model)
        self.attention.sources = _shared_keys(model, list(cache.places))
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.limit, self.captured = position_limit(model), captured
        self.shifts = inputs.shifts.to(state.past.device)
        self.host_shifts: list[int] = self.shifts.view(-1, len(state.past)).amax(0).tolist()
        self.by_request = {k: v.to(state.past.device) for k, v in inputs.by_request.items()}
        self.options = inputs.constants | _transformers.hidden_state_options(layers)
        self.options |= {_transformers.cache_keyword(model): self.attention}
        self.takes_positions, self.activations = takes_positions(model), activation_settings(model)
        self.scales_by_slot = any(
            getattr(each, "attn_temperature_tuning", False) for each in model.modules()
        )
        self.told_length = length  # what a model that asks its cache is told
        self.functions = swappable(packages(model)) if cache.recurrent else []
        self.recurrent_lengths = torch.full_like(state.past, length)  # what the states have read
        self.spare = SPARE_SLOTS_CAPTURED if captured else SPARE_SLOTS
        self.most_slots = length + int(state.remaining.max()) + WIDEST
        # Inference mode saves a few percent, but sharded and quantised weights may not work in it.
        plain = all(type(p) is torch.nn.Parameter and not p.is_meta for p in model.parameters())
        self.mode = torch.inference_mode if plain and not captured else nullcontext

    def take(self) -> None:
        self.cache.release_source()

    def give_back(self, lengths: list[int], *, is_level: bool) -> None:
        self.cache.give_back(min(lengths), is_level=is_level)

    def room(self, lengths: list[int], live: list[int]) -> int:
        """Up to the model's last position, or last slot if that is nearer. Past them, no bound."""
        ends = (end for at in live for end in (lengths[at], lengths[at] + self.host_shifts[at]))
        return min((self.limit - end for end in ends if end < self.limit), default=self.limit)

    def reach(self, lengths: list[int]) -> list[int] | None:
        left = [group.left_in_chunk(lengths) for group in self.cache.groups if group.chunked]
        return [min(each) for each in zip(*left, strict=True)] or None

    def reserve(self, lengths: list[int], live: list[int], width: int) -> bool:
        end = max(lengths) + width + self.packs  # Filler rows need a slot too.
        # Recurrent states can go back only to the start, so the keys must be able to.
        kept = [*lengths, self.cache.length] if self.cache.recurrent else lengths
        moved = [each.reserve(kept, end, self.spare, self.most_slots) for each in self.cache.groups]
        pasts = [lengths[at] for at in live]
        self.told_length = max(pasts)
        return self.attention.prepare(pasts, width, self.limit) or any(moved)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        layout = Rows(tree.sizes * (state.remaining > 0), tree.width, rows)
        # No row goes past the last position of plain decoding, which the model may not have.
        slots = state.past[:, None] + tree.depths.minimum(state.remaining[:, None] - 1)
        inputs = {"input_ids": tree.tokens}
        inputs |= {name: each[:, None].expand_as(slots) for name, each in self.by_request.items()}
        if self.takes_positions:
            inputs["position_ids"] = slots + self.shifts[..., None]
        inputs = {name: self._laid_out(each, layout) for name, each in inputs.items()}
        self.attention.length = self._length_to_tell(slots, layout, state)
        recurrence = (
            recurrent_pass(self.functions, self.cache.recurrent, tree, layout)
            if self.cache.recurrent
            else nullcontext()
        )
        attention = self.attention.during(tree, layout, state.past)
        adapters = activated_on_every_row(self.activations)
        with attention as mask, self.mode(), recurrence as commit_states, adapters, self.kernels():
            outputs = self.model(
                **inputs, **self.options, attention_mask=mask, use_cache=True, return_dict=True
            )
        hidden_states = tuple(outputs.hidden_states[at].flatten(0, 1) for at in self.layers)
        return Output(outputs.logits.flatten(0, 1), hidden_states, layout, commit_states)

    def _laid_out(self, values: Tensor, layout: Rows) -> Tensor:
        """``[..., B, N]`` as the model takes it."""
        if self.packs and values.ndim == 3:
            values = layout.pack(values.permute(1, 2, 0)).T[:, None]
        elif self.packs:
            values = layout.pack(values)[None]
        return values.contiguous().to(self.device)

    def _length_to_tell(self, slots: Tensor, layout: Rows, state: State) -> Any:
        if self.scales_by_slot:  # Llama 4 adds a row's index to it, and scales the query by that.
            own = self._laid_out(slots, layout).flatten()
            return own - torch.arange(len(own), device=own.device)
        # A graph would freeze a number, and compiled code would depend on it.
        return state.past.max() if self.captured or self.packs else self.told_length

    def commit(self, accepted: Accepted, output: Output, state: State) -> None:
        if accepted.width > 1:
            for group in self.cache.groups:
                group.commit(accepted, state.past)
        if output._commit_states is not None:
            counts = accepted.counts
            last = accepted.rows.gather(1, (counts[:, None] - 1).clamp_(min=0))[:, 0]
            output._commit_states(last.where(counts > 0, -1))
            self.recurrent_lengths.add_(counts)

    def discard(self, lengths: list[int]) -> None:
        for group in self.cache.groups:
            group.clear_after(lengths)

    def rewind(self, lengths: list[int]) -> list[int]:
        if not self.cache.recurrent:
            return lengths
        pairs = enumerate(zip(self.recurrent_lengths.tolist(), lengths, strict=True))
        ahead = [at for at, (read, length) in pairs if read != length]
        self.cache.recurrent.reset(ahead)
        self.recurrent_lengths[ahead] = self.cache.length
        return list(self.recurrent_lengths.tolist())

    def recurrent_states(self) -> list[Tensor]:
        return [*self.cache.recurrent.values(), self.recurrent_lengths]

    def written(self, state: State, width: int) -> list[Tensor]:
        keys = [each for group in self.cache.groups for each in group.written(state.past, width)]
        return keys + [each.clone() for each in self.recurrent_states()]


def _shared_keys(model: Any, cached: list[int]) -> dict[int, int]:
    """A layer with no keys of its own reads those of the last layer of its type that has some."""
    kinds = getattr(text_config(model), "layer_types", None) or ()
    sources, last = {}, {}
    for layer, kind in enumerate(kinds):
        if layer in cached:
            last[kind] = layer
        elif kind in last:
            sources[layer] = last[kind]
    return sources
