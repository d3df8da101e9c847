"""Where this installation's code is, and what it is, for the keys of compile caches."""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent
_TOP_LEVEL = ("csrc", "patterns")  # beside the package in a checkout, and inside it in a wheel


def folder(name: str) -> Path:
    """A checkout links it into the package, unless git has made a plain file of the link."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


@functools.cache
def digest() -> str:
    own = [each for each in _PACKAGE.iterdir() if each.name not in _TOP_LEVEL]
    found = hashlib.sha256()
    for entry in (*sorted(own), *map(folder, _TOP_LEVEL)):
        for file in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if file.suffix in (".py", ".c", ".cuh"):
                found.update(file.name.encode() + file.read_bytes())
    return found.hexdigest()
