"""Keeps the speed of a pass from depending on how deep in Python's stack it is called.

CPython maps frames in chunks of 16 kB, and unmaps a chunk on return from its first frame. A loop
whose calls cross a chunk's end so takes a page fault for each, which can double a pass's time.
"""

from collections.abc import Callable
from typing import Any


def with_room(run: Callable[..., Any], *args: Any) -> Any:
    return run(*args)


# A chunk's size is a power of two, so this frame of 256 kB leaves as much free for its callees.
with_room.__code__ = with_room.__code__.replace(co_stacksize=2**15)
