from typing import final

from numpy.typing import ArrayLike
from typing_extensions import disjoint_base

from treespec.drafters._source import Source
from treespec.planning._account import Account

@final
class Prediction:
    def __new__(cls, tokens: ArrayLike) -> Prediction: ...

@disjoint_base
class KnownText(Source):
    def __init__(self, batch: int, account: Account | None, name: str) -> None: ...

@final
class Predictions(KnownText): ...

@final
class Grammars(KnownText):
    def __init__(self, batch: int, account: Account | None) -> None: ...

@final
class Padding(KnownText): ...
