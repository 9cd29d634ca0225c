"""EAGLE-3: a decoder layer that reads a hidden state and the next token side by side."""

from typing import Any

import torch
from torch import Tensor, nn

from treespec.heads._description import Description
from treespec.heads._head import Autoregressive
from treespec.heads._trained import TrainedHead
from treespec.targets._transformers import CACHE

# Config options of which only one value is implemented. Any other value is refused.
SUPPORTED_VALUES = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
}


class Eagle3(TrainedHead, Autoregressive):
    def build(self, description: Description) -> None:
        settings, tensors, width = (
            description.settings,
            description.tensors,
            self.config.hidden_size,
        )
        for name, value in SUPPORTED_VALUES.items():
            settings.choice(name, value)
        names = "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"
        self.switches = {name: settings.get(name, bool, False) for name in names}
        self.switches["norm_before_fc"] |= "input_norm.weight" in tensors
        self.switches["fc_norm"] |= "fc_norm.0.weight" in tensors
        self.norm_before_residual, self.norm_output, before_fc, each_state = self.switches.values()
        self.input_norm = self.new_norm(self.fc.in_features) if before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            self.new_norm(self.target_width) if each_state else nn.Identity()
            for _ in self.state_layers
        )
        layer: Any
        for at, layer in enumerate(self.layers):
            # The first layer reads the token's embedding beside the hidden state. Later layers do
            # so only in DeepSpec's heads.
            if at == 0 or f"layers.{at}.hidden_norm.weight" in tensors:
                layer.hidden_norm = self.new_norm(width)
                for name in ("q_proj", "k_proj", "v_proj"):
                    size = getattr(layer.self_attn, name).out_features
                    setattr(layer.self_attn, name, nn.Linear(2 * width, size))

    def project(self, states: list[Tensor]) -> Tensor:
        normed = [norm(each) for norm, each in zip(self.fc_norm, states, strict=True)]
        hidden: Tensor = self.fc(self.input_norm(torch.cat(normed, -1)))
        return hidden

    def forward(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        embedded = self.embed(tokens).detach()  # No gradient may reach the target's embedding.
        return self.run_layers(hidden, embedded, positions, mask, cache)

    def run_layers(
        self, hidden: Tensor, embedded: Tensor, positions: Tensor, mask: Any, cache: Any
    ) -> Tensor:
        rotation, embedded = self.rotary_emb(hidden, positions), embedded.to(hidden.dtype)
        shared = {"position_embeddings": rotation, "attention_mask": mask, CACHE: cache}
        layer: Any
        for layer in self.layers:
            if not hasattr(layer, "hidden_norm"):
                hidden = layer(hidden, **shared)
                continue
            normed = layer.hidden_norm(hidden)
            paired = torch.cat([layer.input_layernorm(embedded), normed], -1)
            residual = normed if self.norm_before_residual else hidden
            hidden = residual + layer.self_attn(paired, **shared)[0]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output: Tensor = self.norm(hidden) if self.norm_output else hidden
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        return self.unembed(self.final_norm(hidden))

    def final_norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = hidden if self.norm_output else self.norm(hidden)
        return normed
