"""The head that is being trained: creating it, loading an existing one, and exporting it.

It is one Llama layer of the target's width. It reads the hidden states at a half and at three
quarters of the target's depth, and before its last layer. Its LM head is a frozen copy of the
target's rows for the commonest quarter of the vocabulary, between 4,096 and 32,768 tokens.
"""

import os
import re
from typing import Any

import torch
from torch import Tensor

from treespec.heads._checkpoint import Checkpoint
from treespec.heads._description import EAGLE_IDS, Description, describe
from treespec.heads._eagle3 import Eagle3
from treespec.heads._head import TargetParts
from treespec.heads._loading import errors_prefixed_with, read_head
from treespec.heads._settings import Settings
from treespec.targets._models import device_of, position_limit, text_config

FROZEN = "lm_head.", "embed_tokens."
LAYER_KEYS = {
    "attention_bias",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "mlp_bias",
    "model_type",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "sliding_window",
    "use_sliding_window",
    "vocab_size",
}


class Student:
    """An EAGLE-3 head in float32. Its LM head is a subset of the target's rows, and is frozen.

    The draft vocabulary can therefore be chosen anew at each save, from all the chats so far.
    """

    def __init__(self, model: Any, start_from: str | None) -> None:
        self._model, self.device = model, device_of(model)
        self.unembedding, like = _unembedding(model), torch.empty(0, device=self.device)
        # The draft vocabulary of a loaded head whose LM head differs from the target's. That
        # vocabulary cannot be chosen anew.
        self.fixed_tokens: Tensor | None = None
        self.is_new, target = start_from is None, TargetParts.of(model)
        if start_from is None:
            self.head = Eagle3(describe(Settings(_new_config(model)), {}, target))
            self.head.load_weights(self._initial_weights(), like.float())
        else:
            with errors_prefixed_with(start_from):
                _check_trainable(description := read_head(Checkpoint(start_from), target))
                self.head = Eagle3(description)
                self.head.load_weights(description.tensors, like.float())
            self._keep_own_lm_head()
        self.weights = {n: w for n, w in self.head.named_parameters() if not n.startswith(FROZEN)}
        for weight in self.weights.values():
            weight.requires_grad_()

    def _initial_weights(self) -> dict[str, Tensor]:
        generator, weights = torch.Generator().manual_seed(0), {}
        for name, each in self.head.state_dict().items():
            weights[name] = torch.ones(each.shape)
            if each.ndim == 2:
                weights[name].normal_(std=0.5 * each.shape[1] ** -0.5, generator=generator)
        # The token's embedding reaches the output only through attention. With equal query and key
        # weights, each row attends to itself from the first step. Scaling up the embedding's
        # columns of the value weights then makes the result depend mostly on the row's token.
        config, of = self.head.config, "layers.0.self_attn.{}_proj.weight".format
        keys = weights[of("k")].mul_(3).unflatten(0, (config.num_key_value_heads, -1))
        copies = config.num_attention_heads // config.num_key_value_heads
        weights[of("q")] = keys.repeat_interleave(copies, 0).flatten(0, 1)
        weights[of("v")][:, : config.hidden_size] *= 3
        weights[of("o")] *= 2
        # Scale the final norm so that the initial logits have a standard deviation of about 2,
        # whatever the scale of the target's LM head.
        rows = self.unembedding[:: 1 + len(self.unembedding) // 4096].float()
        weights["norm.weight"] *= 2 / float((rows - rows.mean(0)).norm(dim=1).mean())
        return weights

    def _keep_own_lm_head(self) -> None:
        if (layer := getattr(self.head, "lm_head", None)) is not None:
            tokens = self.head.target_tokens
            tokens = (
                torch.arange(len(layer.weight), device=self.device) if tokens is None else tokens
            )
            if not layer.weight.bfloat16().equal(self.unembedding[tokens].bfloat16()):
                self.unembedding[tokens], self.fixed_tokens = (
                    layer.weight.to(self.unembedding),
                    tokens,
                )

    def vocabulary(self, counts: Tensor) -> Tensor:
        """Returns the draft vocabulary: the tokens with the highest counts, sorted by id.

        Ties, as among unseen tokens, go to the lower id, since tokenizers list common tokens first.
        """
        if self.fixed_tokens is not None:
            return self.fixed_tokens
        size = min(max(len(counts) // 4, min(len(counts) * 7 // 8, 4096)), 32768)
        return counts.argsort(descending=True, stable=True)[:size].sort().values

    def checkpoint(self, tokens: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the head's config and tensors in `speculators`' layout, for that vocabulary."""
        head, model, tokens = self.head, self._model, tokens.cpu()
        tensors = head.state_dict() | {"lm_head.weight": self.unembedding[tokens]}
        tensors = {
            name: each.to("cpu", torch.bfloat16).contiguous() for name, each in tensors.items()
        }
        if len(tokens) < len(self.unembedding):
            tensors["d2t"] = tokens - torch.arange(len(tokens))
            tensors["t2d"] = torch.zeros(len(self.unembedding), dtype=torch.bool).index_fill(
                0, tokens, True
            )
        layer = {k: v for k, v in head.config.to_diff_dict().items() if k in LAYER_KEYS}
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3, "verifier_accept_k": 1}
        verifier = {
            "name_or_path": _hub_name(model),
            "architectures": [type(model).__name__],
        }
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [proposal | {"accept_tolerance": 0.0}],
                "verifier": verifier,
            },
            "dtype": "bfloat16",
            "draft_vocab_size": len(tokens),
            "tie_word_embeddings": False,
            EAGLE_IDS: [*map(int, head.state_layers)],
            **head.switches,
            "transformer_layer_config": layer | {"tie_word_embeddings": False},
        }
        return config, tensors


def _hub_name(model: Any) -> str | None:
    """A folder's path means nothing on another machine, and may tell who its owner is."""
    name = str(model.name_or_path or "")
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.isdir(name) else None


def _check_trainable(description: Description) -> None:
    """Refuses a head that could not be saved in `speculators`' EAGLE-3 layout."""
    if description.family != "eagle3":
        raise ValueError("only an EAGLE-3 head can be trained further")
    width, rotary = description.target.config.hidden_size, description.rotary
    traits = {
        "a hidden size that differs from its target's": description.layer.hidden_size != width,
        "a partial rotary embedding": rotary.rotated_size != rotary.size,
        "token embeddings fed to later layers": "layers.1.hidden_norm.weight"
        in description.tensors,
    }
    for trait, is_present in traits.items():
        if is_present:
            raise ValueError(f"a head with {trait} cannot be trained further")


def _new_config(model: Any) -> dict[str, Any]:
    """Returns a new head's config: one Llama layer of the target's width, for any architecture."""
    target = text_config(model)
    width, last = target.hidden_size, target.num_hidden_layers
    sizes = (128,) * (width >= 2048) + (64, 32, 16, 8, 4, 2)
    size = next((each for each in sizes if width % each == 0 and 4 * each <= width), 2)
    heads = width // size
    layer = {
        "model_type": "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // next(n for n in (4, 3, 2, 1) if heads % n == 0),
        "head_dim": size,
        "max_position_embeddings": min(position_limit(model), 2**17),
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    reads = [last // 2, 3 * last // 4, last - 1]
    reads = sorted({*reads, *range(max(0, last - 3), last)} if len({*reads}) < 3 else reads)[-3:]
    return {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        EAGLE_IDS: reads,
        "norm_before_residual": True,
        "fc_norm": True,
    }


@torch.no_grad()
def _unembedding(model: Any) -> Tensor:
    """Returns the target's LM head as a ``[V, H]`` matrix, even if quantised or with an adapter."""
    layer, device = model.get_output_embeddings(), device_of(model)
    if type(layer) is torch.nn.Linear and not layer.weight.is_meta:
        return layer.weight.to(device, copy=True)
    units = torch.eye(text_config(model).hidden_size, dtype=model.dtype, device=device)
    matrix: Tensor = (layer(units) - layer(0 * units[:1])).T.to(device).contiguous()
    return matrix
