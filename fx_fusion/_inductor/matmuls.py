"""Lowers an op that is a sum of matmuls to library calls that accumulate in one buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from fx_fusion._inductor.kernels import realised
from fx_fusion._library.linear import linear_cat, linear_gelu


@dataclass(frozen=True)
class Product:
    """`alpha · x @ weight`"""

    x: Any
    weight: Any
    alpha: float = 1


@dataclass(frozen=True)
class Sum:
    """`bias`, if any, and the products in order. The tanh GELU is the last one's epilogue."""

    bias: Any
    products: Sequence[Product]
    gelu: bool = False


def lower(op: OpOverload, *args: Any) -> Any:
    """`NotImplemented` where only the op itself gives the right values."""
    total = SUMS[op](*args)
    if total is None:
        return NotImplemented
    channels = total.products[-1].x.get_size()[1]
    if total.gelu and not V.graph.sizevars.statically_known_gt(channels, 0):
        return NotImplemented  # with no input channels, torch leaves the GELU out
    return ir.TensorBox.create(Matmuls(op.name(), total))


class Matmuls(ir.ExternKernelOut):
    """One operation, so that Inductor neither takes it apart nor puts a template in its place."""

    def __init__(self, label: str, total: Sum) -> None:
        first = total.products[0]
        shape = [first.x.get_size()[0], first.weight.get_size()[1]]
        layout = ir.FixedLayout(first.x.get_device(), first.x.get_dtype(), shape)
        tensors = [each for product in total.products for each in (product.x, product.weight)]
        tensors += [] if total.bias is None else [total.bias]
        super().__init__(layout, list(map(realised, tensors)))
        self.label, self.gelu = label, total.gelu
        self.alphas = [product.alpha for product in total.products]

    def codegen(self, wrapper: Any) -> None:
        inputs: Any = self.inputs
        out, names = self.get_name(), [each.codegen_reference() for each in inputs]
        addend = names.pop() if len(names) % 2 else None
        self.codegen_comment(wrapper)
        for at, alpha in enumerate(self.alphas):
            gelu = self.gelu and at == len(self.alphas) - 1
            call = _call(out, addend, names[2 * at], names[2 * at + 1], alpha, gelu)
            wrapper.writeline(call if at else f"{call}  # {self.label}")
            addend = out


def _call(out: str, addend: str | None, x: str, weight: str, alpha: float, gelu: bool) -> str:
    """Autocast leaves a call with `out` alone."""
    if addend is None and alpha == 1 and not gelu:
        return f"torch.mm({x}, {weight}, out={out})"
    options = [
        *(["beta=0"] if addend is None else []),  # so what `out` holds is not read
        *([f"alpha={alpha!r}"] if alpha != 1 else []),
        *(["use_gelu=True"] if gelu else []),
    ]
    arguments = ", ".join([addend or out, x, weight, *options, f"out={out}"])
    return f"torch.{'_addmm_activation' if gelu else 'addmm'}({arguments})"


def _linear_gelu(bias: Any, x: Any, weight: Any) -> Sum:
    return Sum(bias, [Product(x, weight)], gelu=True)


def _linear_cat(bias: Any, parts: Sequence[Any], weight: Any) -> Sum | None:
    if weight.get_dtype() == torch.float16:  # where a partial sum could overflow
        return None
    weight, widths = realised(weight), [part.get_size()[1] for part in parts]
    starts = itertools.accumulate(widths, initial=0)
    products = [
        Product(part, _rows(weight, start, width))
        for part, start, width in zip(parts, starts, widths, strict=False)
    ]
    # Each partial sum is rounded, so the narrowest part, whose sum is the smallest, goes first.
    hint = V.graph.sizevars.optimization_hint
    return Sum(bias, sorted(products, key=lambda each: hint(each.x.get_size()[1])))


def _rows(matrix: Any, start: Any, count: Any) -> ir.ReinterpretView:
    storage, whole = ir.as_storage_and_layout(matrix)
    shape, offset = [count, whole.size[1]], whole.offset + start * whole.stride[0]
    layout = ir.FixedLayout(whole.device, whole.dtype, shape, whole.stride, offset)
    return ir.ReinterpretView(data=storage, layout=layout)


# Each op as a sum, or None where it is not one.
SUMS: dict[OpOverload, Callable[..., Sum | None]] = {
    linear_gelu: _linear_gelu,
    linear_cat: _linear_cat,
}
