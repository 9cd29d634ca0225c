from typing import final

@final
class Account:
    def __reduce__(self) -> tuple[type[Account], tuple[()]]: ...
