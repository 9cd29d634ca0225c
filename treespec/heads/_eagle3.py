"""EAGLE-3, in its authors' layout and that of `speculators`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from treespec.heads._checkpoint import Settings
from treespec.heads._head import Autoregressive
from treespec.heads._trained import LAYER_SWITCHES, SPECULATORS_KEYS, Trained
from treespec.targets._models import device_of
from treespec.targets._transformers import CACHE

FAMILIES: dict[str, Any] = {
    "llama": (llama.LlamaDecoderLayer, llama.LlamaRotaryEmbedding, llama.LlamaModel.config_class),
    "qwen3": (qwen3.Qwen3DecoderLayer, qwen3.Qwen3RotaryEmbedding, qwen3.Qwen3Model.config_class),
}
IDS = "eagle_aux_hidden_state_layer_ids"
SWITCHES = "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"


class Eagle3(Trained, Autoregressive):
    def __init__(self, top: Settings, model: Any) -> None:
        by_speculators = "transformer_layer_config" in top
        inner = top.part("transformer_layer_config") if by_speculators else top
        if (family := inner.get("model_type", str, "qwen3")) not in FAMILIES:
            raise ValueError(f"its layers must be of type llama or qwen3, got {family!r}")
        layer, rotary, kind = FAMILIES[family]
        super().__init__(inner, kind, model)
        config, width, last = self.config, self.target_width, self.target_layers
        self.draft_vocabulary = top.get("draft_vocab_size", int, self.draft_vocabulary)
        self.scales_embeddings = False
        nested = top.part("eagle_config", {})
        if nested.get(IDS, list, None):
            self.read_layers(nested, IDS, 1)
        else:
            self.read_layers(top, IDS, 0, [2, last // 2, last - 3])
        self.switches = {name: top.get(name, bool, False) for name in SWITCHES}
        self.norm_before_residual, self.norm_output, before_fc, each_state = self.switches.values()
        top.require(target_hidden_size=width)
        nested.require(
            use_aux_hidden_state=True,
            use_input_layernorm_in_first_layer=True,
            use_last_layernorm=True,
            next_layer_regular=True,
            parallel_draft_step=1,
        )
        nested.refuse_others("parallel_draft_heads_num_layers")
        inner.refuse_others(*LAYER_SWITCHES, only_true=True)
        if by_speculators:
            top.refuse_others(*SPECULATORS_KEYS)

        def norm(size: int = width) -> nn.Module:
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.rotary_emb, features = rotary(config).to(device_of(model)), len(self.reads) * width
        with torch.device("meta"):
            self.layers = nn.ModuleList(layer(config, at) for at in range(len(self.windows)))
            self.fc, self.norm = nn.Linear(features, width, bias=False), norm()
            self.input_norm = norm(features) if before_fc else nn.Identity()
            self.fc_norm = nn.ModuleList(
                norm() if each_state else nn.Identity() for _ in self.reads
            )
            # The first layer attends from the embedding and the hidden state side by side.
            first: Any = self.layers[0]
            first.hidden_norm = norm()
            for name in ("q_proj", "k_proj", "v_proj"):
                size = getattr(first.self_attn, name).out_features
                setattr(first.self_attn, name, nn.Linear(2 * width, size, config.attention_bias))

    def project(self, states: list[Tensor]) -> Tensor:
        normed = [norm(each) for norm, each in zip(self.fc_norm, states, strict=True)]
        hidden: Tensor = self.fc(self.input_norm(torch.cat(normed, -1)))
        return hidden

    def forward(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        first: Any
        first, *others = self.layers
        rotation = self.rotary_emb(hidden, positions)
        shared = {"position_embeddings": rotation, "attention_mask": mask, CACHE: cache}
        normed = first.hidden_norm(hidden)
        embedded = self.embed(tokens).detach().to(hidden.dtype)  # Training leaves the target alone.
        paired = torch.cat([first.input_layernorm(embedded), normed], -1)
        hidden = (normed if self.norm_before_residual else hidden) + first.self_attn(
            paired, **shared
        )[0]
        hidden = hidden + first.mlp(first.post_attention_layernorm(hidden))
        for layer in others:
            hidden = layer(hidden, **shared)
        output: Tensor = self.norm(hidden) if self.norm_output else hidden
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        return self.unembed(self.final_norm(hidden))

    def final_norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = hidden if self.norm_output else self.norm(hidden)
        return normed
