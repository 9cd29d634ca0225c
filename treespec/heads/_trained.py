"""The base class of heads that have their own checkpoint. It builds layers and loads weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from treespec.heads._description import Description
from treespec.heads._head import Head

MASK_TOKEN = "mask_token_id", "ptd_token_id"


class TrainedHead(Head):
    """A head whose modules are built on the meta device, and get their weights from `take`."""

    # Whether to apply the scale of the target's embedding module, as in Gemma.
    scales_embeddings = False

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.config, self.target_width = description.layer, description.target.config.hidden_size
        self.state_layers, self.windows = description.state_layers, description.windows
        self.vocabulary, self.draft_vocabulary = (
            self.config.vocab_size,
            description.draft_vocabulary,
        )
        self.rotary_emb = description.rotary.to(description.target.device)
        config, tensors, width = self.config, description.tensors, self.config.hidden_size
        kind = qwen3.Qwen3DecoderLayer if config.model_type == "qwen3" else llama.LlamaDecoderLayer
        # The target's modules are kept in a dict, so that torch does not register them as the
        # head's.
        self._borrowed: dict[str, Any] = {}
        with torch.device("meta"):
            self.layers = nn.ModuleList(kind(config, at) for at in range(len(self.windows)))
            self.fc = nn.Linear(len(self.state_layers) * self.target_width, width, bias=False)
            self.norm, is_narrow = self.new_norm(width), width != self.target_width
            if "embed_tokens.weight" in tensors or is_narrow:
                self.embed_tokens = nn.Embedding(self.vocabulary, width)
            else:
                self._borrowed["embed_tokens"] = description.target.embedding
            if "lm_head.weight" in tensors or is_narrow or self.draft_vocabulary != self.vocabulary:
                self.lm_head = nn.Linear(width, self.draft_vocabulary, bias=False)
            else:
                self._borrowed["lm_head"] = description.target.unembedding
            self.build(description)
            for name, module in self.named_modules():
                if isinstance(module, nn.Linear) and name.startswith(("layers.", "fc", "lm_head")):
                    bias = nn.Parameter(torch.empty(module.out_features))
                    module.register_parameter("bias", bias if f"{name}.bias" in tensors else None)
        description.settings.refuse_unread(description.target.config)

    def build(self, description: Description) -> None:
        """Adds the family's own modules, and reads its options from the config."""
        raise NotImplementedError

    def new_norm(self, size: int) -> nn.Module:
        return llama.LlamaRMSNorm(size, self.config.rms_norm_eps)

    def add_mask(self, description: Description) -> None:
        """Sets up the mask token, which stands in for the tokens that a parallel head drafts."""
        self.mask_token: int = description.settings.first(MASK_TOKEN, int)
        if self.mask_token >= self.vocabulary:
            raise ValueError(f"its mask_token_id {self.mask_token} is outside the vocabulary")
        vector = nn.Parameter(torch.empty(self.config.hidden_size))
        self.mask_embedding = vector if "mask_embedding" in description.tensors else None

    def load_weights(self, tensors: dict[str, Tensor], like: Tensor) -> None:
        """Checks the checkpoint's tensors, and loads them with the dtype and device of `like`."""
        given = dict(tensors)
        offsets = given.pop("d2t", None)
        _check_tensors(given, self.state_dict())
        if self.draft_vocabulary != self.vocabulary or (
            offsets is not None and offsets.bool().any()
        ):
            tokens = _target_tokens(offsets, self.draft_vocabulary, self.vocabulary)
            self.target_tokens = tokens.to(like.device)
        given = self.rotary_emb.reordered(given)
        self.load_state_dict({k: v.to(like).contiguous() for k, v in given.items()}, assign=True)
        self.requires_grad_(False).eval()
        row = like.new_zeros(1, self.config.num_key_value_heads, 1, self.config.head_dim)
        self.cached = [(row, row)] * len(self.windows)

    def embed(self, tokens: Tensor) -> Tensor:
        module: Any = self._borrowed.get("embed_tokens") or self.embed_tokens
        # The embedding is offloaded, so call the module: its hook fetches the weights.
        if module.weight.is_meta:
            embedded: Tensor = module(tokens).to(tokens.device)
            scale = 1 if self.scales_embeddings else getattr(module, "embed_scale", 1)
            return embedded / scale
        plain = partial(nn.functional.embedding, weight=module.weight)
        embed: Callable[[Tensor], Tensor] = module if self.scales_embeddings else plain
        return embed(tokens.to(module.weight.device)).to(tokens.device)

    def embed_masks(self, like: Tensor, count: int) -> Tensor:
        """Returns mask embeddings, ``[B, count, H]``, for the batch size and device of `like`."""
        vector: Tensor | None = self.mask_embedding
        if vector is None:
            vector = self.embed(torch.full((1, 1), self.mask_token, device=like.device))
        return vector.expand(len(like), count, -1)

    def borrowed_unembedding(self) -> list[Any]:
        return [self._borrowed["lm_head"]] if "lm_head" in self._borrowed else []

    def unembed(self, hidden: Tensor) -> Tensor:
        logits: Tensor = (self._borrowed.get("lm_head") or self.lm_head)(hidden)
        return logits


def _check_tensors(given: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    missing, unknown = wanted.keys() - given.keys(), given.keys() - wanted.keys()
    for what, names in ("has unknown", unknown), ("lacks the", missing):
        if names:
            more = f" and {len(names) - 5} more" * (len(names) > 5)
            raise ValueError(f"it {what} tensors {', '.join(sorted(names)[:5])}{more}")
    for name, tensor in given.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"its {name} is quantised, as {tensor.dtype}")
        if tensor.shape != wanted[name].shape:
            raise ValueError(
                f"its {name} has shape {tuple(tensor.shape)}, where its config, its other tensors "
                f"and the target need {tuple(wanted[name].shape)}"
            )


def _target_tokens(offsets: Tensor | None, size: int, vocabulary: int) -> Tensor:
    is_integer = offsets is not None and "int" in str(offsets.dtype) and not offsets.is_quantized
    if offsets is None or offsets.shape != (size,) or not is_integer:
        raise ValueError(f"its vocabulary of {size} needs an integer tensor d2t of that length")
    tokens = torch.arange(size, device=offsets.device) + offsets.long()
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError(f"its d2t names tokens outside the target's {vocabulary}")
    return tokens
