"""Trees as plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treespec.core import _masks, _tree


@dataclass(frozen=True, eq=False)
class Tree:
    """Two ``[..., N]`` tensors, with the rows of a `treespec.Tree`. They are not copied."""

    tokens: Tensor
    parents: Tensor


@torch.library.custom_op("treespec::_mask_and_depths", mutates_args=())
def mask_and_depths(
    parents: Tensor, dtype: torch.dtype, window: int | None
) -> tuple[Tensor, Tensor]:
    """The additive mask among a tree's own rows, and their depths."""
    tree = _tree.Tree(parents, parents)
    return _masks.attention_mask(tree, dtype=dtype, window=window), _masks.position_ids(tree)


@mask_and_depths.register_fake
def _(parents: Tensor, dtype: torch.dtype, window: int | None) -> tuple[Tensor, Tensor]:
    mask = parents.new_empty((*parents.shape, parents.shape[-1]), dtype=dtype)
    return mask, parents.new_empty(parents.shape, dtype=torch.long)
