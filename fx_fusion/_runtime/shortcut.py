"""A launch in one call into C.

Between matmuls the host's caches are cold, and each step in Python costs up to a microsecond.
"""

import array
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fx_fusion._runtime.strided import LOW_BITS
from fx_fusion._sources import folder

# Launches and returns True, unless a tensor is unaligned or the driver refuses.
Shortcut = Callable[[tuple[Tensor, ...]], bool]


@dataclass(frozen=True)
class DriverCall:
    """It starts with the addresses of `cuLaunchKernelEx` and of its first two arguments."""

    launch_kernel: int
    config: int
    function: int
    words: Sequence[int]
    device: int
    current_stream: Callable[[int], int]
    owner: object  # of the memory at `config`

    def shortcut(self, offsets: Sequence[int]) -> Shortcut | None:
        """Each of the first words is a tensor's address and its offset in bytes."""
        if not (extension := _extension()):
            return None
        words = [*offsets, *self.words[len(offsets) :]]
        head = self.launch_kernel, self.config, self.function, LOW_BITS, len(offsets), len(words)
        call = array.array("q", [*head, *words]).tobytes()
        return extension.bind((call, self.current_stream, self.device, self.owner))


@functools.cache
def _extension() -> Any:
    """Triton needs the same C compiler, but a saved function can run where there is none."""
    source = (folder("csrc") / "shortcut.c").read_text(encoding="utf-8")
    try:
        from triton.runtime.build import compile_module_from_src

        return compile_module_from_src(source, "fx_fusion_shortcut")
    except Exception as error:
        logging.getLogger("fx_fusion").info("launching from Python, as no C builds here: %s", error)
        return None
