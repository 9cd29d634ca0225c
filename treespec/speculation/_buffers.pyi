from typing import final

from treespec.core._places import Place

@final
class Views: ...

@final
class Buffers:
    def __new__(
        cls, place: Place, batch: int, max_width: int, shared: Buffers | None = None
    ) -> Buffers: ...
