"""What a benchmark case is, and how it is run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]

# A case is a generator of steps. The first builds and compiles, beside other cases. The later ones
# have the machine to themselves, and the last yields a row for each variant, the others None.
# Launches are slower once the profiler has been on, so it is started after the second step.
Steps = Iterator[dict[str, Row] | None]


def title(name: str, use: str) -> str:
    return name if use == "bf16" else f"{name} ({use})"


@dataclass(frozen=True)
class Settings:
    device: str
    tiny: bool
    variants: tuple[str, ...]
    cuda_graphs: bool = False
    use: str = "bf16"  # that of the case being run

    def pick(self, usual: Sequence[str], others: Sequence[str] = ()) -> list[str]:
        """Those of a case's variants that were asked for."""
        asked = {*self.variants, *(usual if "default" in self.variants else ())}
        return [name for name in (*usual, *others) if name in asked or "all" in asked]


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    steps: Callable[[str, Settings], Steps]
    own_process: bool = False
    use: str = "bf16"

    @property
    def title(self) -> str:
        return title(self.name, self.use)
