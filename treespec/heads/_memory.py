"""A head's cache between turns. It rides on the caller's cache, and so on that cache's copies."""

from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from torch import Tensor

from treespec.decode._protocols import Integers

ATTRIBUTE = "_treespec_memories"


class Memory(NamedTuple):
    """Nothing writes to it."""

    layers: list[tuple[Tensor, Tensor]]
    past: Integers  # each request's rows
    ends: Integers  # its tokens in the target's cache after the last of them

    def up_to(self, ends: Integers | int) -> "Memory":
        lost = (self.ends - ends).clip(0)
        return Memory(self.layers, (self.past - lost).clip(0), self.ends - lost)


class _Memories:
    def __init__(self) -> None:
        # With the tokens that each was made from, and the slot of their first.
        self.by_head: WeakKeyDictionary[Any, tuple[Memory, Tensor, int]] = WeakKeyDictionary()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # A stored cache must not need treespec.


def remember(cache: Any, head: Any, memory: Memory, tokens: Tensor, first: int) -> None:
    memories = _Memories()
    memories.by_head[head] = memory, tokens, first
    setattr(cache, ATTRIBUTE, memories)


def recall(cache: Any, head: Any, tokens: Tensor, first: int) -> Memory | None:
    """What the last turn left, as far as the text is still the same."""
    memories: _Memories | None = getattr(cache, ATTRIBUTE, None)
    if not memories or head not in memories.by_head:
        return None
    memory, earlier, earlier_first = memories.by_head[head]
    if len(earlier) != len(tokens):
        return None
    start = max(first, earlier_first)
    old, new = earlier[:, start - earlier_first :], tokens[:, start - first :]
    shared = min(old.shape[1], new.shape[1])
    same = (old[:, :shared] == new[:, :shared]).cumprod(1).sum(1).cpu().numpy()
    return memory.up_to(start + same - 1)  # A row holds the next token too.
