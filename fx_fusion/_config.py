"""`fx_fusion.config`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

_DEVICES = ("cuda", "cpu")


@dataclass(frozen=True)
class Settings:
    """The flags that shape one compilation."""

    norm_rope: bool = True
    adaln: bool = True
    linear_gelu: bool = True
    concat: bool = True
    inplace: bool = True
    rotate_shards: bool = False
    strict: bool = False
    devices: tuple[str, ...] = ("cuda",)


class Config:
    """Flags are read when a graph is compiled; code that is already compiled stays as it is.

    Attributes:
        enabled: whether plain `torch.compile(model)` fuses too, in every thread.
        norm_rope: whether to fuse QK norm and RoPE.
        adaln: whether to fuse AdaLN and the residual sum in front of it.
        linear_gelu: whether to fold a tanh GELU into its matmul.
        concat: whether matmuls write and read the parts of a concatenation directly.
        inplace: whether ops may overwrite an input that nothing else needs.
        rotate_shards: whether to rotate keys before their all-gather, which changes collectives.
            It is your word that all ranks run the same program.
        strict: whether to raise if a site is left to Inductor, or if one of our passes fails.
        devices: the device types to fuse on. The CPU runs slow reference ops, for testing.
    """

    enabled: bool
    norm_rope: bool
    adaln: bool
    linear_gelu: bool
    concat: bool
    inplace: bool
    rotate_shards: bool
    strict: bool
    devices: tuple[str, ...]

    def __init__(self) -> None:
        vars(self).update(vars(Settings()), enabled=False)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = _checked(name, value)
        if name == "enabled" and value:
            from fx_fusion._compiler.compilation import (
                join_plain_compile,
            )  # which imports this module

            join_plain_compile()

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _FLAGS)})"

    @contextlib.contextmanager
    def patch(self, **flags: Any) -> Iterator[None]:
        """Sets flags inside a `with` block, or a decorated function."""
        flags = {name: _checked(name, value) for name, value in flags.items()}
        before = {name: getattr(self, name) for name in flags}
        try:
            for name, value in flags.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)


def current_settings() -> Settings:
    return Settings(**{field.name: getattr(config, field.name) for field in fields(Settings)})


def _checked(name: str, value: Any) -> Any:
    if name not in _FLAGS:
        raise AttributeError(f"fx_fusion.config: expected one of {_FLAGS}, got {name!r}")
    if name != "devices":
        if not isinstance(value, bool):
            raise TypeError(f"fx_fusion.config.{name}: expected a bool, got {value!r}")
        return value
    if not isinstance(value, tuple | list) or not all(each in _DEVICES for each in value):
        raise ValueError(
            f"fx_fusion.config.devices: expected a tuple from {_DEVICES}, got {value!r}"
        )
    return tuple(value)


_FLAGS = ("enabled", *(field.name for field in fields(Settings)))
config = Config()
