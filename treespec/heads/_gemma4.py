"""Gemma 4's assistant models.

An assistant has no KV cache of its own. Every drafted row attends to the target's cache, from the
root's position.
"""

from typing import Any

import torch
from torch import Tensor

from treespec.decode._protocols import UNBOUNDED, State
from treespec.heads._cache import HeadCache
from treespec.heads._growth import Expand, Frontier
from treespec.heads._head import Head, Span, check_fit
from treespec.ops._layout import Scoring
from treespec.targets._attention import intercepted
from treespec.targets._kv import LayerGroup
from treespec.targets._models import device_of

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"


class Gemma4Assistant(Head):
    state_layers = (-1,)

    def __init__(self, assistant: Any, model: Any) -> None:
        super().__init__()
        own_config = assistant.config.get_text_config()
        target = model.config.get_text_config(decoder=True)
        if not target.model_type.startswith("gemma4"):
            raise ValueError(f"it is for a Gemma 4 target, not {target.model_type}")
        # For each layer type, the assistant reads the cache of the target's last layer of that type
        # that stores its own keys.
        stored = target.layer_types[: target.num_hidden_layers - (target.num_kv_shared_layers or 0)]
        self.sources = {
            kind: at for at, kind in enumerate(stored) if kind in own_config.layer_types
        }
        sizes = [
            {k: config.per_layer_config[at].head_dim for at, k in enumerate(config.layer_types)}
            for config in (own_config, target)
        ]
        check_fit(
            ("width", assistant.config.backbone_hidden_size, target.hidden_size),
            ("vocabulary", own_config.vocab_size, target.vocab_size),
            ("attention head size", sizes[0], {kind: sizes[1][kind] for kind in self.sources}),
            ("device", device_of(assistant), device_of(model)),
            ("dtype", assistant.dtype, model.dtype),
        )
        self.assistant, self.config, self.kinds = assistant, own_config, own_config.layer_types
        self.windows, self.cached = [], []
        self.vocabulary = target.vocab_size
        self._borrowed = (model.get_input_embeddings(),)

    def read(self, text: Span, context: HeadCache) -> Tensor:
        return text.features

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        if context.target is None:
            raise ValueError(
                "a Gemma 4 assistant reads the target's cache, so it must be passed directly as "
                "the drafter, with a target that can verify trees"
            )
        shared, masks, assistant, hidden = {}, {}, self.assistant, last
        for kind, layer in self.sources.items():
            group, index = context.target.places[layer]
            roots = group.indices(state.past).to(group.device)
            end = group.capacity if group.workspace.captured else int(roots.max())
            shared[kind] = tuple(each[:, :, :end] for each in group.layers[index][:2])
            masks[kind] = _visible(group, roots, end)
        positions = state.position.to(last.device)[:, None]

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
        ) -> Tensor:
            """All rows see the same keys, so the query heads of one KV head fold into rows."""
            folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
            mixed = torch.nn.functional.scaled_dot_product_attention(
                folded, key, value, masks[self.kinds[layer]], scale=scoring.scale
            )
            return mixed.reshape(*query.shape[:3], -1).transpose(1, 2)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal hidden
            embedded = self._borrowed[0](frontier.last_tokens.to(last.device))
            paired = assistant.pre_projection(torch.cat([embedded, frontier.inherit(hidden)], -1))
            with intercepted(attend, paired.dtype, paired.device) as mask:
                output = assistant.model(
                    inputs_embeds=paired,
                    attention_mask=dict.fromkeys(shared, mask),
                    position_ids=positions.expand(-1, frontier.width),
                    shared_kv_states=shared,
                    use_cache=False,
                ).last_hidden_state
            hidden = assistant.post_projection(output)
            return self._logits(output)

        return expand

    def _logits(self, output: Tensor) -> Tensor:
        """Returns the logits. Ordered embeddings score only the likeliest clusters of tokens.

        transformers has a module for that, but it reads a value on the host, which a CUDA graph
        cannot capture.
        """
        clusters, head = self.assistant.masked_embedding, self.assistant.lm_head
        if clusters is None:
            logits: Tensor = head(output)
            return logits
        chosen = clusters.centroids(output).topk(clusters.centroid_intermediate_top_k).indices
        tokens = clusters.token_ordering.view(clusters.num_centroids, -1)[chosen].flatten(2).long()
        scores = torch.einsum("bnh,bnth->bnt", output, head.weight[tokens])
        unscored = output.new_full((*output.shape[:2], len(head.weight)), -torch.inf)
        return unscored.scatter_(-1, tokens, scores)


def _visible(group: LayerGroup, roots: Tensor, end: int) -> Tensor:
    """Returns a mask, ``[B, 1, 1, end]``, of the target's cached tokens that the root sees."""
    distances = roots[:, None] - torch.arange(end, device=roots.device)
    visible = (distances > 0) & (distances < (group.window or UNBOUNDED)) & ~group.hidden[:, :end]
    return visible[:, None, None]
