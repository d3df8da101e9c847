"""Lowers an op that is a sum of matmuls to library calls that accumulate in one buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from fx_fusion._inductor.kernels import realised
from fx_fusion._library.linear import beta_for, linear_cat, linear_gelu, linear_sum, linear_sum_


@dataclass(frozen=True)
class Product:
    """`alpha · x @ weight`"""

    x: Any
    weight: Any
    alpha: float = 1


@dataclass(frozen=True)
class Sum:
    """`addend`, if any, and the products in order. The tanh GELU is the last one's epilogue."""

    addend: Any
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
    if op._schema.is_mutable:
        Accumulation(op.name(), total)
        return None
    return ir.TensorBox.create(Matmuls(op.name(), total))


def lower_joined_rows(parts: Sequence[Any]) -> Any:
    """Inductor has a matmul write into a concatenation only if its layout is still open."""
    for part in parts:
        matmul: Any = getattr(part.data, "data", None)
        is_fresh = isinstance(matmul, ir.ExternKernelOut) and type(matmul.layout) is ir.FixedLayout
        if is_fresh and matmul.get_name() not in V.graph.mutated_buffers:
            matmul.layout = ir.FlexibleLayout(part.get_device(), part.get_dtype(), part.get_size())
    with config.patch(comprehensive_padding=False):  # the op's result is dense
        return ir.TensorBox(ir.ConcatKernel.create(parts, 0))


class Matmuls(ir.ExternKernelOut):
    """One operation, so that Inductor neither takes it apart nor puts a template in its place."""

    def __init__(self, label: str, total: Sum) -> None:
        first = total.products[0]
        shape = [first.x.get_size()[0], first.weight.get_size()[1]]
        layout = ir.FixedLayout(first.x.get_device(), first.x.get_dtype(), shape)
        super().__init__(layout, _tensors(total))
        self.label, self.total = label, total

    def codegen(self, wrapper: Any) -> None:
        _write_calls(self, wrapper, self.get_name())


class Accumulation(ir.ExternKernel):
    """The same, in the buffer of the addend."""

    def __init__(self, label: str, total: Sum) -> None:
        tensors: Any = self.unwrap_storage(_tensors(total))
        nothing = ir.NoneLayout(device=tensors[-1].get_device())
        super().__init__(None, nothing, tensors)
        self.label, self.total = label, total
        self.mutation_outputs = [ir.MutationOutput(nothing, tensors[-1], self)]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        _write_calls(self, wrapper, None)


def _tensors(total: Sum) -> list[Any]:
    tensors = [each for product in total.products for each in (product.x, product.weight)]
    return list(map(realised, tensors + ([] if total.addend is None else [total.addend])))


def _write_calls(kernel: Any, wrapper: Any, out: str | None) -> None:
    names, total = [each.codegen_reference() for each in kernel.inputs], kernel.total
    addend = None if total.addend is None else names.pop()
    target: Any = out or addend
    start, beta = (target, 0.0) if addend is None else (addend, 1.0)  # with 0, it is not read
    # The gradients of several layers round their large partial sums anyway, and 1 is faster.
    is_of_layers = V.graph.is_backward and len(total.products) > 2
    kernel.codegen_comment(wrapper)
    for at, product in enumerate(total.products):
        gelu = total.gelu and at == len(total.products) - 1
        tensors = start, names[2 * at], names[2 * at + 1]
        call = _call(target, tensors, product.alpha, int(beta) if gelu else beta, gelu)
        wrapper.writeline(call if at else f"{call}  # {kernel.label}")
        start, beta = target, 1 if is_of_layers else beta_for(product.x.get_dtype())


def _call(out: str, tensors: Sequence[str], alpha: float, beta: float, gelu: bool) -> str:
    """Autocast leaves a call with `out` alone."""
    if (alpha, beta, gelu) == (1, 0, False):
        return f"torch.mm({', '.join(tensors[1:])}, out={out})"
    options = [
        *([f"beta={beta!r}"] if beta != 1 else []),
        *([f"alpha={alpha!r}"] if alpha != 1 else []),
        *(["use_gelu=True"] if gelu else []),
    ]
    arguments = ", ".join([*tensors, *options, f"out={out}"])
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


def _linear_sum(addend: Any, xs: Any, weights: Any, alphas: Any, gelu: bool) -> Sum:
    return Sum(addend, list(map(Product, xs, weights, alphas)), gelu)


def _rows(matrix: Any, start: Any, count: Any) -> ir.ReinterpretView:
    storage, whole = ir.as_storage_and_layout(matrix)
    shape, offset = [count, whole.size[1]], whole.offset + start * whole.stride[0]
    layout = ir.FixedLayout(whole.device, whole.dtype, shape, whole.stride, offset)
    return ir.ReinterpretView(data=storage, layout=layout)


# Each op as a sum, or None where it is not one.
SUMS: dict[OpOverload, Callable[..., Sum | None]] = {
    linear_gelu: _linear_gelu,
    linear_cat: _linear_cat,
    linear_sum: _linear_sum,
    linear_sum_: _linear_sum,
}
