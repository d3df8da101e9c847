"""The activation functions. Their values, slopes and spellings in a graph all follow from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

FunctionName = Literal["identity", "gelu_tanh", "gelu", "silu"]


@dataclass(frozen=True)
class Function:
    """`x · (offset + weight · core(polynomial(x)))`. A `library` is `torch` or `sympy`."""

    in_cpp: str  # its type in `csrc/ends/functions.cuh`
    core: Literal["tanh", "erf", "sigmoid"] | None
    polynomial: Mapping[int, float]  # a factor for each power
    weight: float = 1.0
    offset: float = 0.0

    def value(self, x: Any, library: Any) -> Any:
        return x * (self.offset + self.weight * self._core(x, library)[0]) if self.core else x

    def slope(self, x: Any, library: Any) -> Any:
        if self.core is None:
            return x**0
        core, outer = self._core(x, library)
        inner = sum(power * factor * x**power for power, factor in self.polynomial.items())
        return self.offset + self.weight * (core + outer * inner)

    def _core(self, x: Any, library: Any) -> tuple[Any, Any]:
        """Its value, and its slope."""
        u = sum(factor * x**power for power, factor in self.polynomial.items())
        if self.core == "tanh":
            return library.tanh(u), 1 - library.tanh(u) ** 2
        if self.core == "erf":
            return library.erf(u), 2 / math.sqrt(math.pi) * library.exp(-(u**2))
        sigmoid = 1 / (1 + library.exp(-u))
        return sigmoid, sigmoid * (1 - sigmoid)


_LINEAR = math.sqrt(2 / math.pi)
FUNCTIONS: dict[FunctionName, Function] = {
    "identity": Function("Identity", None, {}),
    "gelu_tanh": Function("GeluTanh", "tanh", {1: _LINEAR, 3: _LINEAR * 0.044715}, 0.5, 0.5),
    "gelu": Function("Gelu", "erf", {1: math.sqrt(0.5)}, 0.5, 0.5),
    "silu": Function("Silu", "sigmoid", {1: 1.0}),
}
