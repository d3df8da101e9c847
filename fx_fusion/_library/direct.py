"""What Inductor's generated code calls in place of a kernel's op. This is the hot path.

Compile caches and saved functions hold that code. Keep this module's name and the signatures of
`Kernel` and `Kernel.launch`, and add only arguments that have defaults.
"""

from collections.abc import Callable, Sequence
from operator import add
from typing import Any

import torch
from torch import Tensor

from fx_fusion._library.checks import require
from fx_fusion._library.family import OPS, Plan, Result
from fx_fusion._runtime.shortcut import Shortcut
from fx_fusion._runtime.strided import LOW_BITS
from fx_fusion._torch.tensors import is_profiling, profile_event, reinterpret

# A dtype, a shape, strides, and the offset in elements from the tensor that is passed.
Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]
# A plan, and each offset in bytes.
_Prepared = tuple[Plan, list[int]]

_MOST_PREPARED = 4096


class Kernel:
    """A call of `torch.ops.fx_fusion.<op>` whose layouts follow from the symbolic sizes.

    `layouts(*sizes)` describes the op's tensors, of which the first `inputs` are its inputs. The
    first launch with some sizes and alignments makes all of the op's checks, and later ones none.
    """

    def __init__(
        self, op: str, form: str, inputs: int, layouts: Callable[..., Sequence[Layout]]
    ) -> None:
        self._op, self._event = OPS[op], f"fx_fusion::{op}"
        self._form, self._inputs, self._layouts = form, inputs, layouts
        self._prepared: dict[Any, _Prepared] = {}  # by sizes and alignments
        self._shortcuts: dict[tuple[int, ...], Shortcut | None] = {}  # for aligned tensors

    def launch(self, *tensors: Tensor, sizes: tuple[int, ...] = ()) -> None:
        """`tensors` are the base of each layout, and then the results that are to be filled.

        They are on the same device in every call.
        """
        shortcut = self._shortcuts.get(sizes)
        if is_profiling():
            with profile_event(self._event):
                self._launch(shortcut, tensors, sizes)
        elif not (shortcut and shortcut(tensors)):
            self._launch(None, tensors, sizes)

    def _launch(
        self, shortcut: Shortcut | None, tensors: tuple[Tensor, ...], sizes: tuple[int, ...]
    ) -> None:
        if shortcut and shortcut(tensors):
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        key = (sizes, *[address & LOW_BITS for address in addresses])
        plan, offsets = self._prepared.get(key) or self._prepare(key, tensors, sizes)
        if not plan.submit([*map(add, addresses, offsets)]):
            views = self._views(tensors, sizes)
            plan.compute([*views, *tensors[len(views) :]])

    def _views(self, tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        pairs = zip(tensors, self._layouts(*sizes), strict=False)
        return [reinterpret(base, *layout) for base, layout in pairs]

    def _prepare(self, key: Any, tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> _Prepared:
        layouts, views = self._layouts(*sizes), self._views(tensors, sizes)
        plan, _ = self._op.plan(views[: self._inputs], views[self._inputs :], self._form)
        results = tensors[len(layouts) :]
        for result, wanted in zip(results, plan.fresh, strict=True):
            _check_result(result, wanted)
        offsets = [offset * dtype.itemsize for dtype, _, _, offset in layouts]
        offsets += [0] * len(results)
        if len(self._prepared) >= _MOST_PREPARED:
            self._prepared.clear()
            self._shortcuts.clear()
        if plan.launcher and not any(key[1:]):
            self._shortcuts[sizes] = plan.launcher.driver_call().shortcut(offsets)
        prepared = self._prepared[key] = plan, offsets
        return prepared


def _check_result(result: Tensor, wanted: Result) -> None:
    """The code that allocated it may come from another version of this package."""
    got = Result(tuple(result.shape), result.stride(), result.dtype)
    steps = zip(got.shape, got.strides, wanted.strides, strict=False)
    is_laid_out = 0 in got.shape or all(size == 1 or own == step for size, own, step in steps)
    fits = (got.shape, got.dtype) == (wanted.shape, wanted.dtype) and is_laid_out
    require(fits, "out", str(wanted), got)
    require(result.data_ptr() % 16 == 0, "out", "an address aligned to 16 bytes", "another")
