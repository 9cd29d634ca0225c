from collections.abc import Hashable, Sequence
from typing import Any, final

from torch import Tensor

from treespec.cpu._four_bits import FourBits

class Unsupported(ValueError): ...

@final
class Value:
    @property
    def width(self) -> int: ...
    def heads(
        self, size: int, start: int = 0, count: int | None = None, stride: int | None = None
    ) -> Value: ...
    def whole(self) -> Value: ...

@final
class Program:
    def embed(self, table: Tensor, out: Hashable) -> Value: ...
    def given(self, example: Tensor, name: Hashable) -> Value: ...
    def multiply(
        self, x: Value, layers: list[tuple[Tensor | FourBits, Tensor | None, Hashable]]
    ) -> list[Value]: ...
    def normalise(
        self, x: Value, weight: Tensor, epsilon: float, offset: float, out: Hashable
    ) -> Value: ...
    def rotate(self, x: Value, cosines: Value, sines: Value, out: Hashable) -> Value: ...
    def add(self, x: Value, other: Value, factor: float, out: Hashable) -> Value: ...
    def scale(
        self,
        x: Value,
        factor: float,
        out: Hashable,
        *,
        divides: bool = False,
        like: Tensor | None = None,
    ) -> Value: ...
    def activate(self, function: int, x: Value, times: Value | None, out: Hashable) -> Value: ...
    def attend(
        self, query: Value, key: Value, value: Value, scale: float, softcap: float, out: Hashable
    ) -> Value: ...
    def mix_experts(
        self,
        x: Value,
        logits: Value,
        gate_up: Tensor | FourBits,
        down: Tensor | FourBits,
        function: int,
        count: int,
        renormalises: bool,
        out: Hashable,
    ) -> Value: ...
    def convolve(self, x: Value, weight: Tensor, out: Hashable) -> Value: ...
    def delta_rule(
        self,
        query: Value,
        key: Value,
        value: Value,
        rates: Value,
        steps: Value,
        log_scales: Tensor,
        biases: Tensor,
        out: Hashable,
    ) -> Value: ...
    def select(self, x: Value, out: Hashable) -> Value: ...
    def is_current(self) -> bool: ...
    def run(
        self,
        rows: int,
        tokens: Any,
        scored: Any,
        given: dict[Hashable, Any],
        caches: list[tuple[Tensor, Tensor, Any]],
        states: Sequence[Tensor] = ...,
        trees: tuple[Any, Any] | None = None,
    ) -> None: ...
    def commit(self, last_rows: Any) -> None: ...
