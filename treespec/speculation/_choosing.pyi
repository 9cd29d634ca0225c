from typing import final

@final
class Choosing:
    def __new__(cls, batch: int) -> Choosing: ...
