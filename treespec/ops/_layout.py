"""What both implementations of tree attention are told besides queries, keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where each request's rows and cached keys are. It serves every layer with one window.

    The R queries are packed, request after request. Those from ``starts[-1]`` on are filler.
    They are each tree's rows from N - Q on, as the earlier ones may have had a pass already.
    The tensors are contiguous.
    """

    starts: Tensor  # [B + 1]: each request's first query
    past: Tensor  # [B]: its root's slot, where its rows' keys begin
    first: Tensor  # [B]: its first slot that is not padding
    depths: Tensor  # [B, Q]
    tree_mask: Tensor  # [B, Q, N], additive, with the window applied
    key_mask: Tensor | None  # [B, slots], additive: padding after `first`
    window: int | None


class Scoring(NamedTuple):
    """How a layer turns products into weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # [H]: the logit of a key that has no value


def additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return hidden.to(dtype) * torch.finfo(dtype).min
