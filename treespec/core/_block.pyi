from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class Block:
    @property
    def width(self) -> int: ...

def copy_like(array: NDArray[Any], like: Any) -> Any: ...
def packed(block: Block) -> Any: ...
