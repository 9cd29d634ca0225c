"""The named tuples of the public API."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

from treespec.core._places import is_tensor

if TYPE_CHECKING:
    from treespec.core._tree import Tree


def to_pickle(*fields: Any) -> tuple[Any, ...]:
    """Copies of tensors. A queue between processes moves them into memory that both ends share."""
    return tuple(deepcopy(each) if is_tensor(each) else each for each in fields)


class HedgeNode(NamedTuple):
    """A leaf beside the spine: the drafter's candidate of `rank` (2 or more) at `depth`."""

    depth: int
    rank: int
    token: int


class TreeRow(NamedTuple):
    """One verify row."""

    token: int
    depth: int
    parent_row: int


class PackedBeams(NamedTuple):
    """A tree, and the row ``[..., W, L]`` of each beam token: 0 for one that is not in it."""

    tree: "Tree"
    beam_rows: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), to_pickle(*self)


class Pruned(NamedTuple):
    """A tree, and the row ``[..., N]`` that each of its rows came from: -1 for padding."""

    tree: "Tree"
    rows: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), to_pickle(*self)
