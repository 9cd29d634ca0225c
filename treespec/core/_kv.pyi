from typing import Any

from treespec.core._accepted import Accepted

def compact_kv(
    cache: Any, accepted: Accepted, past: Any, *, axis: int = -2, batch_axis: int | None = None
) -> None: ...
def compact_paged_kv(
    cache: Any, accepted: Accepted, slots: Any, *, axis: int | tuple[int, int] = 0
) -> None: ...
