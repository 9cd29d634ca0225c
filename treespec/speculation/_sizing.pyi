from typing import final

from numpy.typing import ArrayLike

from treespec.planning._curve import CostCurve

MAX_TREE_WIDTH: int

@final
class Sizing:
    lockstep: bool
    @property
    def curve(self) -> CostCurve | None: ...
    @property
    def is_timed(self) -> bool: ...
    @property
    def nodes(self) -> int: ...
    @property
    def max_width(self) -> int: ...
    def __init__(
        self,
        batch: int,
        curve: CostCurve | None,
        *,
        nodes: int | None = None,
        widths: ArrayLike | None = None,
        only_listed: bool = False,
        packs: bool = False,
        captured: bool = False,
        closed: bool = False,
    ) -> None: ...
