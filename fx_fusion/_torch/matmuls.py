"""Lowers an op that is a sum of matmuls to library calls that accumulate in one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from fx_fusion._library.matmuls import SUMS, Sum, Term
from fx_fusion._torch.launches import realised


def lower(op: OpOverload, *args: Any) -> Any:
    """`NotImplemented` where only the op itself gives the right values."""
    total = SUMS[op](*args)
    if total is None:
        return NotImplemented
    channels = total.terms[-1].x.get_size()[1]
    if total.gelu and not V.graph.sizevars.statically_known_gt(channels, 0):
        return NotImplemented  # with no input channels, torch leaves the GELU out
    if op._schema.is_mutable:
        Accumulation(op.name(), total)
        return None
    return ir.TensorBox.create(Matmuls(op.name(), total))


def lower_concatenation(parts: Sequence[Any]) -> Any:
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
        first = total.terms[0]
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
    tensors = [each for term in total.terms for each in (term.x, _rows_read(term))]
    return list(map(realised, tensors + ([] if total.addend is None else [total.addend])))


def _write_calls(kernel: Any, wrapper: Any, out: str | None) -> None:
    names, total = [each.codegen_reference() for each in kernel.inputs], kernel.total
    addend = None if total.addend is None else names.pop()
    target: Any = out or addend
    start = addend or target  # with a beta of 0, it is not read
    # The gradients of several layers round their large partial sums anyway, and that is faster.
    is_of_layers = V.graph.is_backward and len(total.terms) > 2
    kernel.codegen_comment(wrapper)
    for at, (term, beta, gelu) in enumerate(total.steps(rounds_terms=is_of_layers)):
        call = _call(target, (start, *names[2 * at : 2 * at + 2]), term.alpha, beta, gelu)
        wrapper.writeline(call if at else f"{call}  # {kernel.label}")
        start = target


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


def _rows_read(term: Term) -> Any:
    if term.first_row is None:
        return term.weight
    storage, whole = ir.as_storage_and_layout(realised(term.weight))
    shape = [term.x.get_size()[1], whole.size[1]]
    offset = whole.offset + term.first_row * whole.stride[0]
    layout = ir.FixedLayout(whole.device, whole.dtype, shape, whole.stride, offset)
    return ir.ReinterpretView(data=storage, layout=layout)
