from typing import final

from treespec.drafters._lookup import Lookups
from treespec.drafters._source import Source

@final
class Planner:
    def __new__(
        cls,
        batch: int,
        lookups: Lookups,
        drafters: list[Source],
        known: list[Source],
        padding: Source,
    ) -> Planner: ...
