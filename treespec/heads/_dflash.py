"""DFlash: one pass over a block of mask tokens scores every depth at once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from treespec.core._tree import Tree
from treespec.decode._protocols import State
from treespec.decode._rows import Rows
from treespec.heads._cache import HeadCache
from treespec.heads._convolution import Convolution, run_convolved
from treespec.heads._description import Description
from treespec.heads._growth import Expand
from treespec.heads._head import Head, Parallel, Span, checked_depth, masked_chain
from treespec.heads._trained import TrainedHead
from treespec.ops._layout import Layout
from treespec.targets._attention import TreeAttention
from treespec.targets._kv import LayerGroup
from treespec.targets._transformers import CACHE

# For this layout and family, sliding-window layers are non-causal within the block by default.
NON_CAUSAL_WINDOWS = "speculators", "dflash2"


class BlockAttention(TreeAttention):
    """Attention over a block: a chain of rows that may also attend to later rows of the block."""

    def __init__(self, *arguments: Any, causal: tuple[bool, bool], from_root: bool) -> None:
        """`causal` is a pair: for full-attention layers, and for sliding-window layers.

        With `from_root`, every row's window is measured from the root and not from the row itself.
        """
        super().__init__(*arguments)
        self.causal, self.from_root = causal, from_root

    def layout(self, group: LayerGroup, tree: Tree, rows: Rows, past: Tensor) -> Layout:
        layout, slides = super().layout(group, tree, rows, past), group.window is not None
        if not self.causal[slides]:
            layout = layout._replace(tree_mask=torch.zeros_like(layout.tree_mask))
        if self.from_root:
            layout = layout._replace(depths=torch.zeros_like(layout.depths))
        return layout


class DFlash(TrainedHead, Parallel):
    # Whether the root's row drafts a token. The config can override this default.
    root_predicts = False

    def build(self, description: Description) -> None:
        settings, layout = description.settings, description.layout
        self.add_mask(description)
        self.scratch = settings.get("block_size", int)
        # Either each row predicts the next token, or each mask row predicts the token at its own
        # position. In the second case the root's row drafts nothing, and is skipped.
        names = "sample_from_anchor", "shift_label"
        self.skipped = int(not settings.first(names, bool, self.root_predicts))
        self.depth = checked_depth(self.scratch - self.skipped, "block_size")
        self.scales_embeddings = layout == "authors"
        # The other layouts' window size excludes the row itself, and ours includes it.
        if layout != "authors":
            self.windows = [None if each is None else each + 1 for each in self.windows]
        causal = settings.first(("causal", "is_causal"), bool, None)
        causal = settings.get("causal_head", bool, False) or causal
        both_ways = layout == "transformers" or (layout, description.family) == NON_CAUSAL_WINDOWS
        both_ways = settings.get("sliding_window_non_causal", bool, both_ways)
        causal = (False, not both_ways) if causal is None else (causal, causal)
        self.attention = partial(BlockAttention, causal=causal, from_root=layout == "speculators")
        settings.choice("attention_mode", "gqa", "mha")
        self.multiplier = settings.get("output_multiplier", float, 1)
        self.softcap = settings.get("final_logit_softcapping", float, 0)
        self.hidden_norm = self.new_norm(self.config.hidden_size)
        self.convolves = "layers.0.attention_conv.base_kernel" in description.tensors
        if self.convolves or settings.get("conv_kernel_size", int, 0):
            for layer in self.layers:
                layer.attention_conv = Convolution(description)
                layer.mlp_conv = Convolution(description)

    def project(self, states: list[Tensor]) -> Tensor:
        features: Tensor = self.hidden_norm(self.fc(torch.cat(states, -1)))
        return features

    def read(self, text: Span, context: HeadCache) -> Tensor:
        """Caches the text, with every layer's keys and values made straight from the features."""
        features = text.features
        cos, sin = self.rotary_emb(features, text.positions)
        shape = *features.shape[:2], -1, self.config.head_dim
        context.attention.place(text.chain.width, context.rows(text.chain.width), context.past)
        for index, layer in enumerate(self.layers):
            attention: Any = layer.self_attn
            keys = attention.k_proj(features).view(shape)
            keys = (attention.k_norm(keys) if hasattr(attention, "k_norm") else keys).transpose(
                1, 2
            )
            keys = keys * cos[:, None] + rotate_half(keys) * sin[:, None]
            values = attention.v_proj(features).view(shape).transpose(1, 2)
            context.attention.write(index, keys, values)
        return features[..., :1]  # A draft needs only the cache, so this is a placeholder.

    def block(self, last: Tensor, state: State, context: HeadCache) -> Tensor:
        """Runs the root and its masks, and returns the last hidden states, ``[B, block, H]``.

        The first `skipped` rows draft no token.
        """
        chain, root = masked_chain(state.root, self.scratch), state.root.to(last.device)
        hidden = torch.cat([self.embed(root[:, None]), self.embed_masks(last, self.scratch - 1)], 1)
        rotation = self.rotary_emb(hidden, (state.position[:, None] + chain.depths).to(last.device))
        shared = {"position_embeddings": rotation, CACHE: context.attention}
        with context.during(chain, self.scratch) as mask:
            for layer in self.layers:
                run = partial(run_convolved, layer) if self.convolves else layer
                hidden = run(hidden, attention_mask=mask, **shared)
        normed: Tensor = self.norm(hidden)
        return normed

    def logits(self, block: Tensor, depth: int) -> Tensor:
        logits = self.unembed(block[:, self.skipped : self.skipped + depth])
        logits = logits if self.multiplier == 1 else logits * self.multiplier
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def table(self, last: Tensor, state: State, context: HeadCache, depth: int) -> Tensor:
        return self.logits(self.block(last, state, context), depth)


class Corrected(DFlash):
    """DFlash with a bias on each row's logits that depends on the path from the root to the row."""

    # Scores depend on the path, so the tree grows level by level and not from one table.
    propose: Any = Head.propose

    def corrector(self, block: Tensor, last: Tensor) -> Expand:
        """Returns a function that gives the bias on the logits after a frontier's last rows."""
        raise NotImplementedError

    def expander(self, last: Tensor, state: State, context: HeadCache) -> Expand:
        block = self.block(last, state, context)
        logits, bias = self.logits(block, self.depth), self.corrector(block, last)
        return lambda frontier: logits[:, frontier.depth, None] + bias(frontier)

    def states_at(self, block: Tensor, depth: int, width: int) -> Tensor:
        return block[:, self.skipped + depth, None].expand(-1, width, -1)
