"""`fx_fusion.config`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fx_fusion._fusions.fusion import FUSIONS

_DEVICES = ("cuda", "cpu")
on_enabled: list[Callable[[bool], None]] = []  # each is told when that flag is set


@dataclass(frozen=True)
class Settings:
    """The flags that shape one compilation."""

    off: tuple[str, ...]  # the flags of the fusions that are turned off
    inplace: bool
    training: bool
    strict: bool
    devices: tuple[str, ...] | None  # None for any, as in a report


class Config:
    """Flags are read when a graph is compiled; code that is already compiled stays as it is.

    Each fusion has a flag too, which says whether it is made. docs/api.md lists them.

    Attributes:
        enabled: whether plain `torch.compile(model)` fuses too, in every thread.
        inplace: whether ops may overwrite an input that nothing else needs.
        training: whether to fuse sites that need gradients, and their backward.
        strict: whether to raise if a site is left to Inductor, or if one of our passes fails.
        devices: the device types to fuse on. The CPU runs slow reference ops, for testing.
    """

    enabled: bool
    inplace: bool
    training: bool
    strict: bool
    devices: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        return _default(name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = _checked(name, value)
        for listener in on_enabled if name == "enabled" else ():
            listener(value)

    def __dir__(self) -> list[str]:
        return [*_defaults(), "patch"]

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in _defaults())})"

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
    off = tuple(sorted({each.flag for each in FUSIONS if not getattr(config, each.flag)}))
    return Settings(off, config.inplace, config.training, config.strict, config.devices)


def _defaults() -> dict[str, Any]:
    fusions = {each.flag: each.is_on_by_default for each in FUSIONS}
    others = {"inplace": True, "training": True, "strict": False, "devices": ("cuda",)}
    return {"enabled": False, **fusions, **others}


def _default(name: str) -> Any:
    if name not in (defaults := _defaults()):
        raise AttributeError(f"fx_fusion.config: expected one of {tuple(defaults)}, got {name!r}")
    return defaults[name]


def _checked(name: str, value: Any) -> Any:
    _default(name)
    if name != "devices":
        if not isinstance(value, bool):
            raise TypeError(f"fx_fusion.config.{name}: expected a bool, got {value!r}")
        return value
    if not isinstance(value, tuple | list) or not all(each in _DEVICES for each in value):
        raise ValueError(
            f"fx_fusion.config.devices: expected a tuple from {_DEVICES}, got {value!r}"
        )
    return tuple(value)


config = Config()
