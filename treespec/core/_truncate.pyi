from typing import Any

from treespec.core._accepted import Accepted

def truncate(
    accepted: Accepted, *, end_tokens: Any = ..., limit: Any = None, out: Accepted | None = None
) -> Accepted: ...
