"""A transformers model as the loop's target."""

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
from treespec.modeling._attention import Attention
from treespec.modeling._cache import BorrowedCache

SPARE_SLOTS = 128
SPARE_SLOTS_CAPTURED = 1024  # Each time the cache grows, every graph must be captured again.


class ModelTarget:
    """A model after its prefill. See `Target`."""

    def __init__(
        self,
        model: Any,
        cache: BorrowedCache,
        state: State,
        attention: type[Attention],
        *,
        captured: bool = False,
        layers: Sequence[int] = (),
    ) -> None:
        self.model, self.cache, self.layers, self.device = model, cache, layers, model.device
        self.attention, self.packs = attention(cache, model.dtype, captured), attention.packs
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.limit = position_limit(model)
        self.shifts: list[int] = (state.position - state.past).tolist()
        self.spare = SPARE_SLOTS_CAPTURED if captured else SPARE_SLOTS
        self.most_slots = cache.length + int(state.remaining.max()) + WIDEST
        # Inference mode saves a few percent, but sharded and quantised weights may not work in it.
        plain = all(type(each) is torch.nn.Parameter for each in model.parameters())
        self.mode = torch.inference_mode if plain and not captured else nullcontext

    def room(self, lengths: list[int], live: list[int]) -> int:
        """Up to the model's last position, or last slot if that is nearer. Past them, no bound."""
        ends = (end for at in live for end in (lengths[at], lengths[at] + self.shifts[at]))
        return min((self.limit - end for end in ends if end < self.limit), default=self.limit)

    def reserve(self, lengths: list[int], live: list[int], width: int) -> bool:
        end = max(lengths) + width + self.packs  # Filler rows need a slot too.
        moved = [
            each.reserve(lengths, end, self.spare, self.most_slots) for each in self.cache.groups
        ]
        return self.attention.prepare([lengths[at] for at in live], width, self.limit) or any(moved)

    def verify(self, tree: Tree, state: State, rows: int) -> Output:
        layout = Rows(tree.sizes * (state.remaining > 0), tree.width, rows)
        # No row goes past the last position of plain decoding, which the model may not have.
        positions = state.position[:, None] + tree.depths.minimum(state.remaining[:, None] - 1)
        tokens, positions = (
            (layout.pack(each)[None] if self.packs else each.contiguous()).to(self.device)
            for each in (tree.tokens, positions)
        )
        with self.attention.during(tree, layout, state.past) as mask, self.mode():
            outputs = self.model(
                input_ids=tokens,
                position_ids=positions,
                attention_mask=mask,
                cache=self.attention,
                use_cache=True,
                return_dict=True,
                **hidden_state_options(self.layers),
            )
        hidden_states = tuple(outputs.hidden_states[at].flatten(0, 1) for at in self.layers)
        return Output(outputs.logits.flatten(0, 1), hidden_states, layout)

    def commit(self, accepted: Accepted, state: State) -> None:
        if accepted.width > 1:
            for group in self.cache.groups:
                group.commit(accepted, state.past)

    def written(self, state: State, width: int) -> list[Tensor]:
        return [each for group in self.cache.groups for each in group.written(state.past, width)]


def hidden_state_options(layers: Sequence[int]) -> dict[str, Any]:
    return {"output_hidden_states": list(layers)} if layers else {}


def position_limit(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**62
