"""P-EAGLE: EAGLE-3 that drafts every depth in one pass.

Each row below the root takes a learned hidden state and a mask token as its inputs.
"""

import torch
from torch import Tensor, nn

from treespec.decode._protocols import State
from treespec.heads._cache import HeadCache
from treespec.heads._description import Description
from treespec.heads._eagle3 import Eagle3
from treespec.heads._head import Parallel, checked_depth, masked_chain

TRAINED_DEPTH = 8  # the trainers' default


class PEagle(Parallel, Eagle3):
    def build(self, description: Description) -> None:
        super().build(description)
        self.add_mask(description)
        self.mask_hidden = nn.Parameter(torch.empty(1, 1, self.fc.in_features))
        match description.settings.get("speculators_config", dict, {}):
            case {"proposal_methods": [{"speculative_tokens": int(depth)}, *_]}:
                self.scratch = self.depth = checked_depth(depth, "speculative_tokens")
            case _:
                self.scratch = self.depth = TRAINED_DEPTH

    def table(self, last: Tensor, state: State, context: HeadCache, depth: int) -> Tensor:
        if depth == 1:
            return self.logits(last)
        chain, masks = masked_chain(state.root, depth), depth - 1
        hidden = self.project([*self.mask_hidden.chunk(len(self.state_layers), -1)])
        positions = (state.position[:, None] + chain.depths[:, 1:]).to(last.device)
        inputs = hidden.repeat(len(last), masks, 1), self.embed_masks(last, masks), positions
        with context.during(chain, masks, first=-1) as mask:  # The root's row is cached already.
            hidden = self.run_layers(*inputs, mask, context.attention)
        return self.logits(torch.cat([last, hidden], 1))
