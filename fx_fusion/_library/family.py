"""Defines a functional op and its in-place twin from the few things that set a fusion apart.

Both take `(inputs, operands, form)`. `inputs` holds the `x` of each piece of the form, and is what
the twin overwrites. The twin returns only those results that it did not write over an input.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from fx_fusion._forms import codec
from fx_fusion._forms.form import Role, map_tensors, tensors_of
from fx_fusion._library.checks import check_devices, require
from fx_fusion._library.plan_cache import PlanCache
from fx_fusion._library.submitter import Submitter
from fx_fusion._runtime.overlap import overlap, overlaps_itself
from fx_fusion._runtime.program import Launch, Program
from fx_fusion._runtime.strided import Strided
from fx_fusion._torch.tensors import empty_on_gpu

LIBRARY = torch.library.Library("fx_fusion", "DEF")
OPS: dict[str, Op] = {}  # those that launch a kernel, by name
OP_OF_FORM: dict[type, Any] = {}
TWINS: dict[Any, Any] = {}  # each of our ops that has one, with the op that writes in place

F = TypeVar("F")


@dataclass(frozen=True)
class Result:
    """The layout of a new tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> Result:
        """`order` lists the dimensions from the outermost in memory."""
        strides = [0] * len(shape)
        step: Any = 1  # symbolic while tracing
        for dim in reversed(order or range(len(shape))):
            strides[dim] = step
            step = step * torch.sym_max(shape[dim], 1)
        return Result(tuple(shape), tuple(strides), dtype)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Family(abc.ABC, Generic[F]):
    """`F` is the form. An output is named by a pair: the result, and the piece within it."""

    name: ClassVar[str]
    form_type: ClassVar[type]
    join_dim: ClassVar[int]  # along which a result joins its pieces
    twin_returns: ClassVar[bool]  # whether it can have results besides those that it overwrites

    @abc.abstractmethod
    def check(self, form: F) -> None:
        """Raises unless the kernel can run `form` within its tensors."""

    @abc.abstractmethod
    def results(self, form: F) -> list[tuple[Result, list[Strided]]]:
        """Each result, and the `x` of each piece that it joins, if it joins any."""

    @abc.abstractmethod
    def reference(self, form: Any) -> list[list[Tensor]]:
        """Each piece of each result, in float32 or in the result's dtype."""

    @abc.abstractmethod
    def add_tasks(self, program: Program, form: F, outputs: list[list[Strided]]) -> None:
        """Spells the kernel that writes each piece of each result to its output."""

    def check_in_place(self, form: F) -> None:
        """Raises unless the first results of `form` are of a kind that can replace its inputs."""

    def define(self) -> tuple[Any, Any]:
        """Registers the op and its twin, and returns them."""
        op, twin = self.define_op(in_place=False), self.define_op(in_place=True)
        TWINS[op] = twin
        return op, twin

    def define_op(self, *, in_place: bool) -> Any:
        name = self.name + "_" * in_place
        returns = "Tensor[]" if self.twin_returns or not in_place else "()"
        inputs = "Tensor(a!)[]" if in_place else "Tensor[]"
        schema = f"{name}({inputs} inputs, Tensor[] operands, str form) -> {returns}"
        # Both take any strides, but on the functional op this tag would override the layout
        # that the rewrite asks Inductor for.
        layout = (torch.Tag.flexible_layout,) if in_place else ()
        LIBRARY.define(schema, tags=(*layout, torch.Tag.pt2_compliant_tag))
        op = OPS[name] = Op(self, in_place)
        LIBRARY.impl(name, op.run_reference, "CPU")
        LIBRARY.impl(name, op.run_kernel, "CUDA")
        if in_place:
            LIBRARY.impl(name, op.run_functionalized, "Functionalize")
        torch.library.register_fake(f"fx_fusion::{name}", op.run_fake, lib=LIBRARY)
        defined = getattr(torch.ops.fx_fusion, name).default
        OP_OF_FORM.setdefault(self.form_type, defined)
        return defined


class Plan(Submitter):
    """All that follows from a call's form and layouts, whatever the addresses are."""

    def __init__(
        self, op: Op, inputs: int, tensors: Sequence[Tensor], text: str, pointers: Sequence[int]
    ) -> None:
        family, (names, _) = op.family, codec.decode(text)
        require(inputs, "inputs", "at least one tensor", "none")
        require(len(names) == len(tensors), "form", f"{len(tensors)} tensor names", names)
        check_devices(names, tensors)
        self.family, self.name, self.device = family, family.name, tensors[0].device
        self.layouts = list(map(Strided.of, tensors, range(len(names)), names, pointers))
        self.form = codec.bind(text, self.layouts)
        require(isinstance(self.form, family.form_type), "form", family.form_type.__name__, text)
        pieces = [x.slot for x in tensors_of(self.form, Role.INPUT)]
        require(pieces == list(range(inputs)), "inputs", "the x of each piece, in order", text)
        family.check(self.form)
        if op.in_place:
            family.check_in_place(self.form)

        self.fresh: list[Result] = []
        self.outputs: list[list[Strided]] = []
        self.written: list[Strided] = []
        self._apart: set[tuple[int, int, int]] = set()
        for result, sources in family.results(self.form):
            if op.in_place and len(self.written) < inputs:
                for x in sources:
                    require(x.dtype == result.dtype, x.name, f"dtype {result.dtype}", x.dtype)
                self.written += sources
                self.outputs.append(sources)
            else:
                self.outputs.append(self._add_fresh(result, sources))

    def _add_fresh(self, result: Result, sources: list[Strided]) -> list[Strided]:
        slot, dim = len(self.layouts) + len(self.fresh), self.family.join_dim
        self.fresh.append(result)
        whole = Strided(slot, "out", result.dtype, result.shape, result.strides)
        start, parts = 0, []
        for x in sources:
            parts.append(whole.narrow(dim, start, x.shape[dim]))
            start += x.shape[dim]
        return parts or [whole]

    def allocate(self) -> list[Tensor]:
        return [result.allocate(self.device) for result in self.fresh]

    def launch(self) -> Launch:
        program = Program(self.name, len(self.layouts) + len(self.fresh))
        self.family.add_tasks(program, self.form, self.outputs)
        return program.finish()

    @property
    def is_idle(self) -> bool:
        return not any(all(output.shape) for parts in self.outputs for output in parts)

    def compute(self, tensors: Sequence[Tensor]) -> None:
        """What the kernel does, in plain PyTorch. The fresh results follow the op's own tensors."""
        values = self.family.reference(map_tensors(self.form, lambda x, _: tensors[x.slot]))
        for outputs, pieces in zip(self.outputs, values, strict=True):
            for output, value in zip(outputs, pieces, strict=True):
                whole = tensors[output.slot]
                offset = whole.storage_offset() + output.offset
                whole.as_strided(output.shape, output.strides, offset).copy_(value)

    @functools.cached_property
    def _neighbours(self) -> list[tuple[int, int, int, int]]:
        """Each written tensor against each other one, with the distances at which they may meet."""
        for x in self.written:
            got = f"shape {list(x.shape)} with strides {list(x.strides)}"
            require(not overlaps_itself(x), x.name, "elements that do not share memory", got)
        return [
            (x.slot, other.slot, -other.byte_span(), x.byte_span())
            for x in self.written
            for other in self.layouts[x.slot + 1 :]
        ]

    def check_overlap(self, pointers: Sequence[int]) -> None:
        for first, second, low, high in self._neighbours:
            distance = pointers[second] - pointers[first]
            if low < distance < high and (first, second, distance) not in self._apart:
                x, other = self.layouts[first], self.layouts[second]
                expected = "memory of its own, as it is written in place"
                got = f"a tensor that overlaps {other.name}"
                require(not overlap(x, other, distance), x.name, expected, got)
                self._apart.add((first, second, distance))


class Op:
    """The implementations of one op."""

    def __init__(self, family: Family[Any], in_place: bool) -> None:
        self.family = family
        self.in_place = in_place
        self._returns = family.twin_returns or not in_place
        self._plans = PlanCache(functools.partial(Plan, self))

    def plan(
        self, inputs: list[Tensor], operands: list[Tensor], form: str
    ) -> tuple[Plan, list[int]]:
        """The checked plan of a call, and its tensors' addresses."""
        tensors = inputs + operands
        pointers = list(map(Tensor.data_ptr, tensors))
        plan = self._plans.get(len(inputs), tensors, form, pointers)
        if self.in_place:
            plan.check_overlap(pointers)
        return plan, pointers

    def run_kernel(self, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
        operands = operands or []  # AOTInductor passes None for an empty list
        plan, pointers = self.plan(inputs, operands, form)
        device = plan.device.index
        fresh = [empty_on_gpu(each.shape, each.strides, each.dtype, device) for each in plan.fresh]
        pointers += map(Tensor.data_ptr, fresh)
        if not plan.submit(pointers, from_anywhere=True):
            plan.compute(inputs + operands + fresh)
        return fresh if self._returns else None

    def run_reference(self, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
        operands = operands or []
        plan, _ = self.plan(inputs, operands, form)
        fresh = plan.allocate()
        plan.compute(inputs + operands + fresh)
        return fresh if self._returns else None

    def run_functionalized(self, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
        """The twin as tracing sees it: the functional op, and a copy over the inputs.

        torch's own rule refuses an op that returns a list, and with it Inductor writes to the wrong
        place if a view's offset is symbolic, or its base starts within a storage.
        """
        tensors, dim = [*inputs, *operands], self.family.join_dim
        plan = Plan(self, len(inputs), tensors, form, [0] * len(tensors))
        results = getattr(torch.ops.fx_fusion, self.family.name)(inputs, operands, form)
        overwriting = len(results) - len(plan.fresh)
        for parts, result in zip(plan.outputs[:overwriting], results, strict=False):
            pieces = result.split([x.shape[dim] for x in parts], dim)
            for x, piece in zip(parts, pieces, strict=True):
                inputs[x.slot].copy_(piece)
        return results[overwriting:] if self._returns else None

    def run_fake(self, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
        tensors = [*inputs, *operands]
        fresh = Plan(self, len(inputs), tensors, form, [0] * len(tensors)).allocate()
        return fresh if self._returns else None
