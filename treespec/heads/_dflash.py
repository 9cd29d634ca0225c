"""DFlash: one pass over a block of mask tokens scores every depth at once.

Its layouts are its authors' (with JetSpec's causal block), `speculators`' and transformers'.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from treespec.core._best_first import best_first
from treespec.core._tree import Tree
from treespec.decode._chains import chain_parents
from treespec.decode._protocols import State
from treespec.decode._rows import Rows
from treespec.heads._checkpoint import Settings
from treespec.heads._context import Context
from treespec.heads._growth import Beam, Expand, Plan, top
from treespec.heads._head import Text
from treespec.heads._trained import LAYER_SWITCHES, SPECULATORS_KEYS, Trained
from treespec.ops._layout import Layout
from treespec.targets._attention import TreeAttention
from treespec.targets._kv import LayerGroup
from treespec.targets._models import device_of
from treespec.targets._transformers import CACHE

LONGEST_BLOCK = 256
RANKS = 16  # in each line of the table


class BlockAttention(TreeAttention):
    """Over a chain whose rows may also see the later ones."""

    def __init__(self, *arguments: Any, causal: tuple[bool, bool], from_root: bool) -> None:
        """`causal` is for layers without a window, and with one. A window may count `from_root`."""
        super().__init__(*arguments)
        self.causal, self.from_root = causal, from_root

    def layout(self, group: LayerGroup, tree: Tree, rows: Rows, past: Tensor) -> Layout:
        layout, slides = super().layout(group, tree, rows, past), group.window is not None
        if not self.causal[slides]:
            layout = layout._replace(tree_mask=torch.zeros_like(layout.tree_mask))
        if self.from_root:
            layout = layout._replace(depths=torch.zeros_like(layout.depths))
        return layout


class DFlash(Trained):
    root_predicts = False  # unless the config says otherwise

    def __init__(self, top: Settings, model: Any) -> None:
        by_speculators = "transformer_layer_config" in top
        inner = top.part("transformer_layer_config") if by_speculators else top
        super().__init__(inner, Qwen3Config, model)
        own = top.part("dflash_config") if "dflash_config" in top else top
        in_transformers = top.get("model_type", str, "") == "muse_glimmer_assistant"
        if by_speculators:
            self.read_layers(top, "aux_hidden_state_layer_ids", 0)
        else:
            self.read_layers(own, "target_layer_ids", 1)
        self.draft_vocabulary = top.get("draft_vocab_size", int, self.draft_vocabulary)
        self.scratch = (own if "block_size" in own else top).get("block_size", int)
        self.mask_token: int = own.get("mask_token_id", int)
        self.skipped = not top.get("sample_from_anchor", bool, self.root_predicts)
        self.depth = self.scratch - self.skipped
        if not 1 <= self.depth < LONGEST_BLOCK or self.mask_token >= self.config.vocab_size:
            raise ValueError(
                f"its block_size {self.scratch} or mask_token_id {self.mask_token} is out of range"
            )
        self.scales_embeddings = not (by_speculators or in_transformers)
        if not self.scales_embeddings:  # These two count a window without the row itself.
            self.windows = [None if each is None else each + 1 for each in self.windows]
        causal = own.get("causal_head", bool, None) or inner.get("is_causal", bool, None)
        both_ways = top.get("sliding_window_non_causal", bool, in_transformers)
        causal = (False, not both_ways) if causal is None else (causal, causal)
        self.attention = partial(BlockAttention, causal=causal, from_root=by_speculators)

        config, width = self.config, self.target_width
        self.rotary_emb = qwen3.Qwen3RotaryEmbedding(config).to(device_of(model))
        with torch.device("meta"):
            layers = (qwen3.Qwen3DecoderLayer(config, at) for at in range(len(self.windows)))
            self.layers = nn.ModuleList(layers)
            self.fc = nn.Linear(len(self.reads) * width, width, bias=False)
            self.hidden_norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
            self.norm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
            self.extend(top)
        top.require(target_hidden_size=width)
        inner.refuse_others(*LAYER_SWITCHES, only_true=True)
        if own is not top or by_speculators:
            own.refuse_others(*SPECULATORS_KEYS)

    def extend(self, top: Settings) -> None:
        """Adds a successor's modules."""

    def read(self, text: Text, context: Context) -> Tensor:
        """Every layer makes its keys and values straight from the target's states."""
        hidden: Tensor = self.hidden_norm(self.fc(torch.cat(text.states, -1)))
        cos, sin = self.rotary_emb(hidden, text.positions)
        shape = *hidden.shape[:2], -1, self.config.head_dim
        context.attention.place(text.chain.width, context.rows(text.chain.width), context.past)
        for index, layer in enumerate(self.layers):
            attention: Any = layer.self_attn
            keys = attention.k_norm(attention.k_proj(hidden).view(shape)).transpose(1, 2)
            keys = keys * cos[:, None] + qwen3.rotate_half(keys) * sin[:, None]
            context.attention.write(
                index, keys, attention.v_proj(hidden).view(shape).transpose(1, 2)
            )
        return hidden[..., :1]  # A draft starts from the cache alone.

    def block(self, last: Tensor, state: State, context: Context) -> Tensor:
        """The last hidden state for each depth, ``[B, depth, H]``."""
        size = self.scratch
        tokens = nn.functional.pad(state.root[:, None], (0, size - 1), value=self.mask_token)
        chain = Tree(tokens, chain_parents(torch.full_like(state.root, size), size))
        hidden = self.embed(tokens.to(last.device))
        rotation = self.rotary_emb(hidden, (state.position[:, None] + chain.depths).to(last.device))
        with context.during(chain, size) as mask:
            for layer in self.layers:
                hidden = layer(
                    hidden, mask, position_embeddings=rotation, **{CACHE: context.attention}
                )
        normed: Tensor = self.norm(hidden[:, self.skipped :])
        return normed

    def expander(self, last: Tensor, state: State, context: Context) -> Expand:
        logits = self.unembed(self.block(last, state, context))
        return lambda frontier: logits[:, frontier.depth, None].expand(-1, frontier.width, -1)

    def propose(
        self, last: Tensor, state: State, context: Context, plan: Plan, out: Tree
    ) -> Tensor:
        """No score depends on the parent, so the best tree comes straight from the table."""
        if not isinstance(plan, Beam):
            return super().propose(last, state, context, plan, out)
        logits = self.unembed(self.block(last, state, context)[:, : plan.depth])
        logprobs, tokens = top(logits.float().log_softmax(-1), RANKS, state.root.device)
        tokens = (
            tokens if self.target_tokens is None else self.target_tokens.to(tokens.device)[tokens]
        )
        best_first(tokens, logprobs, state.root, nodes=out.width - 1, out=out)
        lines = (out.depths - 1).clamp_(min=0)[..., None]
        is_own = tokens.take_along_dim(lines, 1) == out.tokens[..., None]
        return logprobs.take_along_dim(lines, 1).where(is_own, -torch.inf).amax(-1)
