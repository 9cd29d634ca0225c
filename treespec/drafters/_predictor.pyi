from typing import Any, final

from treespec.drafters._table import Table

@final
class Predictor:
    learning_rate: float
    primed: Table | None
    def __new__(cls, lookup: bool, recycling: bool, max_bytes: int) -> Predictor: ...
    @property
    def table(self) -> Table: ...
    @property
    def weights(self) -> Any: ...

def context_keys(tokens: Any) -> Any: ...
