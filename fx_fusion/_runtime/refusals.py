"""One warning for all the kernels that NVRTC or the driver refuses."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_is_raising = ContextVar("is_raising", default=False)
_has_warned = False


def report(kernel: str, error: Exception) -> None:
    global _has_warned
    if _is_raising.get():
        raise error
    logging.getLogger("fx_fusion").debug("%s was refused: %s", kernel, error)
    if not _has_warned:
        cause = " ".join(str(error).splitlines()[:2])
        warnings.warn(
            f"fx_fusion failed to start {kernel}, and computes its result in plain PyTorch, which "
            f"is slow: {cause}\n`python -m fx_fusion doctor` says what to do.",
            stacklevel=2,
        )
        _has_warned = True  # only now, as a filter may have made an error of the warning


@contextlib.contextmanager
def raising() -> Iterator[None]:
    token = _is_raising.set(True)
    try:
        yield
    finally:
        _is_raising.reset(token)
