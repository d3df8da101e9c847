"""Lowers a kernel's op to a launch from the generated Python, into buffers that Inductor owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._ordered_set import OrderedSet

from fx_fusion._library.direct import Kernel


def lower(op: OpOverload, inputs: Sequence[Any], operands: Sequence[Any], form: str) -> Any:
    tensors = [realised(each) for each in (*inputs, *operands)]
    with V.graph.fake_mode:
        fakes = [ir.ir_node_to_tensor(each) for each in tensors]
        returned = op(fakes[: len(inputs)], fakes[len(inputs) :], form)
    layouts = [ir.FallbackKernel.tensor_to_layout(each) for each in returned or ()]
    launch = Launch(op, tensors, len(inputs), form, layouts)
    return None if returned is None else [ir.TensorBox.create(each) for each in launch.results]


def realised(x: Any) -> Any:
    """`x` in memory, with strides that will not change."""
    x = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(x, freeze=True)
    return x


class Launch(ir.ExternKernel):
    """One operation with several buffers, so that each is allocated only as the kernel starts."""

    def __init__(
        self, op: OpOverload, tensors: list[Any], inputs: int, form: str, layouts: list[Any]
    ) -> None:
        nothing = ir.NoneLayout(device=tensors[0].get_device())
        self.tensors: Any = self.unwrap_storage(tensors)
        super().__init__(None, nothing, self.tensors)
        self.op_name, self.input_count, self.form = op._opname, inputs, form
        written: Any = self.tensors[:inputs] if op._schema.is_mutable else []
        by_buffer = {each.get_name(): each for each in written}  # Q and K may share one
        self.mutation_outputs = [ir.MutationOutput(nothing, x, self) for x in by_buffer.values()]
        self.name = V.graph.register_buffer(self)
        self.results = [_Result(layout, self) for layout in layouts]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self.mutation_outputs, *self.results]

    def should_allocate(self) -> bool:
        return False

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        """Has the scheduler define each symbol before the launch, and pass it to its partition."""
        numbers = (number for x in self.tensors for part in _place(x) for number in part)
        return OrderedSet(s for each in numbers for s in ir.get_free_symbols(each, unbacked_only))

    def codegen(self, wrapper: Any) -> None:
        places = [[list(map(_simplified, part)) for part in _place(x)] for x in self.tensors]
        used = {s for place in places for part in place for each in part for s in each.free_symbols}
        symbols = sorted(map(str, used))
        name = self._define(wrapper, places, symbols)
        arguments = [each.get_name() for each in (*self.tensors, *self.results)]
        if symbols:
            arguments.append(f"sizes=({', '.join(symbols)},)")

        # Inductor drops a result that nothing reads, but the kernel still writes it.
        results = {each.get_name(): each for each in self.results}
        unread = [buffer for buffer in results if buffer in V.graph.removed_buffers]
        for buffer, result in results.items():
            if buffer in unread or not result.should_allocate():
                wrapper.allocated.add(buffer)
                wrapper.writeline(wrapper.make_buffer_allocation(result))
        self.codegen_comment(wrapper, name)
        wrapper.writeline(f"{name}.launch({', '.join(arguments)})")
        for buffer in unread:
            wrapper.writeline(wrapper.make_buffer_free(results[buffer]))

    def _define(self, wrapper: Any, places: list[Any], symbols: list[str]) -> str:
        """Writes the `Kernel` at the top of the module, once for all like calls, and names it."""
        spell, spell_all = wrapper.codegen_python_sizevar, wrapper.codegen_python_shape_tuple
        layouts = ", ".join(
            f"({x.get_dtype()}, {spell_all(shape)}, {spell_all(strides)}, {spell(offset)})"
            for x, (shape, strides, (offset,)) in zip(self.tensors, places, strict=True)
        )
        function = f"lambda {', '.join(symbols)}".rstrip() + f": [{layouts}]"
        source = f"FxFusionKernel({self.op_name!r}, {self.form!r}, {self.input_count}, {function})"
        source += f"  # on {self.get_device()}"  # each device needs a kernel of its own
        if source not in wrapper.src_to_kernel:
            name = f"fx_fusion_{self.op_name}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[source] = name
            wrapper.add_import_once(f"from {Kernel.__module__} import Kernel as FxFusionKernel")
            wrapper.header.writeline(f"{name} = {source}")
        return wrapper.src_to_kernel[source]


class _Result(ir.InputsKernel):
    """A buffer that a `Launch` fills. Inductor takes no plainer kind for one that is in memory."""

    def __init__(self, layout: ir.Layout, launch: Launch) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> ir.Operation:
        return self.launch

    def get_operation_name(self) -> str:
        return self.launch.get_operation_name()

    def should_allocate(self) -> bool:
        # In a backward, Inductor would keep a dead buffer for it through attention, the peak.
        return not V.graph.is_backward


def _place(x: Any) -> tuple[Sequence[Any], ...]:
    """The shape, the strides and, in a list of one, the offset from the buffer of that name."""
    offset = x.get_layout().offset if isinstance(x, ir.ReinterpretView) else 0
    return x.get_size(), x.get_stride(), [offset]


def _simplified(number: Any) -> sympy.Expr:
    return V.graph.sizevars.simplify(sympy.sympify(number))
