from os import PathLike

from typing_extensions import disjoint_base

DRIVER: str

def use_driver(library: str | PathLike[str] | None) -> bool: ...
def uses_driver() -> bool: ...

@disjoint_base
class Kernel:
    def __init__(self, name: str) -> None: ...
    @property
    def name(self) -> str: ...
