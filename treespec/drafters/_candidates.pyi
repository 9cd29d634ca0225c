from typing import final

from treespec.drafters._source import Source

@final
class Candidates:
    vocabulary: int
    chains: bool
    calibrates: bool
    def __new__(cls, batch: int, sources: list[Source]) -> Candidates: ...
