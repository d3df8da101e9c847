"""Runs generated code on the meta device, and notes the memory that each step reads and writes."""

import ast
import contextlib
import re
import types
from dataclasses import dataclass, field
from unittest import mock

import torch
from fake_cuda.triton_accesses import accesses
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fx_fusion._library.family import OPS
from fx_fusion._torch.tensors import reinterpret


@dataclass
class Access:
    """To all of `tensor`, or to the elements at these offsets from its start."""

    tensor: torch.Tensor
    offsets: torch.Tensor | None = None

    @property
    def storage(self):
        return self.tensor.untyped_storage()._cdata

    @property
    def bytes(self):
        x, offsets = self.tensor, self.offsets
        if offsets is None:
            offsets = torch.zeros(1, dtype=torch.int64)
            for size, stride in zip(x.shape, x.stride(), strict=True):
                offsets = (offsets[:, None] + stride * torch.arange(size)).flatten()
        starts = (offsets + x.storage_offset()) * x.itemsize
        return (starts[:, None] + torch.arange(x.itemsize)).flatten()


@dataclass
class Step:
    """`inputs` are those of its reads that our op's twin overwrites."""

    name: str
    reads: list[Access]
    writes: list[Access]
    inputs: list[Access] = field(default_factory=list)
    form: str = ""


def steps_of(source):
    """The last step is the caller's, who reads the results."""
    recorder = _Recorder()
    source = re.sub(r"device=(device\(type=)?'(cuda:0|cuda|cpu)'", r"device=\1'meta'", source)
    source = re.sub(r"(?m)^( +)(torch\..*)  # fx_fusion::(\w+)$", r"\1\2; label('\3')", source)
    scope = recorder.scope(source)
    for node in ast.parse(source).body:
        if kernel := _triton_kernel(node):
            scope[kernel.name] = types.SimpleNamespace(run=recorder.triton(kernel))
        elif ast.unparse(node).startswith(("fx_fusion_", "def get_args", "class Runner")):
            exec(re.sub(r"(?m)^ +from .* import .*$", "", ast.unparse(node)), scope)
    arguments = scope["get_args"]()
    with recorder, mock.patch.object(torch.cuda, "set_device"):
        results = scope["Runner"]([]).call(arguments)
    return [*recorder.steps, Step("return", _accesses(results), [])]


def _triton_kernel(node):
    if ast.unparse(node).partition(" = ")[2].startswith("async_compile.triton("):
        node = ast.parse(node.value.args[1].value).body[-1]
    return node if isinstance(node, ast.FunctionDef) and node.name.startswith("triton_") else None


def _accesses(values):
    return [Access(x) for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta]


def _empty(shape, strides, dtype, **_):
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        results = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)
        given = args[1:] if kwargs.get("beta") == 0 else args
        read = _accesses([given, [x for name, x in kwargs.items() if name != "out"]])
        if read and not op.is_view and op.namespace != "inductor":
            self.steps.append(Step(op._opname, read, _accesses(results)))
        return results

    def scope(self, source):
        """What the module would import."""
        from torch._inductor.select_algorithm import extern_kernels

        nothing = dict.fromkeys(re.findall(r"\b(assert_\w+|get_raw_stream)\(", source), mock.Mock())
        empty = dict.fromkeys(re.findall(r"\b(empty_strided_\w+|rand_strided)\(", source), _empty)
        return nothing | empty | {
            "torch": torch, "aten": torch.ops.aten, "device": torch.device, "inf": torch.inf,
            "extern_kernels": extern_kernels, "copy_if_misaligned": lambda x: x,
            "copy_misaligned": lambda x: x, "contextlib": contextlib,
            "reinterpret_tensor": lambda x, *place: reinterpret(x, x.dtype, *place),
            "FxFusionKernel": self.kernel, "label": self.label,
        }  # fmt: skip

    def label(self, name):
        """The last step was the first matmul of one of our sums, which reads any addend first."""
        step = self.steps[-1]
        step.name, step.inputs = name, step.reads[:-2]

    def kernel(self, name, form, count, layouts):
        def launch(*tensors, sizes=()):
            views = [reinterpret(x, *at) for x, at in zip(tensors, layouts(*sizes), strict=False)]
            read, fresh = _accesses(views), _accesses(tensors[len(views) :])
            written = read[:count] * OPS[name].in_place + fresh
            self.steps.append(Step(name, read, written, read[:count], form))

        return types.SimpleNamespace(launch=launch)

    def triton(self, kernel):
        def run(*arguments, **_):
            found = [(kind, Access(*place)) for kind, *place in accesses(kernel, arguments)]
            read, written = ([x for kind, x in found if kind == k] for k in ("load", "store"))
            self.steps.append(Step(kernel.name, read, written))

        return run
