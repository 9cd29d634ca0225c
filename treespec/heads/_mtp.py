"""A model's own layer for multi-token prediction, as in DeepSeek-V3, GLM and Qwen3.5."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, __version__
from transformers.modeling_layers import MtpLayer, MtpModel

from treespec.heads._head import Autoregressive
from treespec.heads._origin import origin_of
from treespec.targets._hooks import without_user_hooks
from treespec.targets._models import device_of
from treespec.targets._transformers import ignore_checkpoint_keys


class Mtp(Autoregressive):
    """A head made of the model's first MTP layer, which drafts every depth."""

    state_layers = (-1,)

    def __init__(self, model: Any, *origin: str | None) -> None:
        """`origin` is a revision, a subfolder and a cache, as `origin_of` takes them."""
        super().__init__()
        mtp = _load(model, *origin)
        self.config = config = mtp.config
        self.layer, self.vocabulary = mtp.layers[0], config.vocab_size
        kind = (getattr(config, "layer_types", None) or ["full_attention"])[0]
        plain = type(self.layer) is MtpLayer and mtp.use_post_norm and mtp.rotary_emb is not None
        if not plain or kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"treespec does not support the MTP layer of {config.model_type}")
        self.windows = [config.sliding_window if kind == "sliding_attention" else None]
        # A copy, as some rotary embeddings change with the furthest position that they have seen.
        self.rotary_emb = copy.deepcopy(mtp.rotary_emb)
        self.rope_options = (
            {"layer_type": kind} if getattr(mtp, "has_per_layer_rope", False) else {}
        )
        self._borrowed = mtp.embed_tokens, mtp.shared_head
        self.requires_grad_(False).eval()

        # Run one token, to learn the shapes of the layer's keys and values.
        token, cache = torch.zeros(1, 1, dtype=torch.long, device=device_of(model)), DynamicCache()
        embedded = without_user_hooks(mtp.embed_tokens)(token)
        without_user_hooks(self)._run(embedded, embedded, token, None, cache)
        first: Any = cache.layers[0]
        self.cached = [(first.keys, first.values)]

    def forward(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        return self._run(self._borrowed[0](tokens), hidden, positions, mask, cache)

    def _run(
        self, embedded: Tensor, hidden: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        # A multimodal rotary embedding takes three axes, which are equal for text.
        axes = (
            positions.expand(3, -1, -1) if hasattr(self.rotary_emb, "mrope_section") else positions
        )
        rotation = self.rotary_emb(hidden, axes, **self.rope_options)
        output: Tensor = self.layer(embedded, hidden, rotation, mask, positions, cache)
        return output

    def borrowed_unembedding(self) -> list[Any]:
        return [self._borrowed[1]]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._borrowed[1](hidden)
        return logits


def _load(model: Any, *origin: str | None) -> Any:
    """Loads the MTP layers, which transformers finds in the model's own checkpoint."""
    stand_in = copy.copy(model)
    stand_in.config = copy.deepcopy(model.config)
    config = stand_in.config.get_text_config(decoder=True)
    if getattr(config, "num_mtp_layers", None) is None and config.model_type.startswith("qwen3_"):
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    if not getattr(config, "num_mtp_layers", None):
        raise ValueError(f"this {config.model_type} model has no MTP layers")
    if not model.config.name_or_path:
        raise ValueError(
            "MTP layers are read from a checkpoint, and this model was not loaded from one"
        )
    stand_in.config.name_or_path = origin_of(model, *origin)
    stand_in.config.dtype = model.dtype
    # transformers finds the MTP tensors by their layer index, which it knows only for the published
    # model sizes. So add this model's index.
    ignore_checkpoint_keys(stand_in, rf"model\.layers\.{config.num_hidden_layers}\.")
    try:
        return MtpModel.from_pretrained(stand_in, device_map={"": device_of(model)})
    except RuntimeError as error:
        raise ValueError(
            f"the model's checkpoint lacks its MTP layers, or transformers {__version__} cannot "
            f"read them: {error!s:.400}"
        ) from error
