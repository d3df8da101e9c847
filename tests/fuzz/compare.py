"""Compiles programs as one graph, and says where each differs from eager."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import warnings
from dataclasses import dataclass, field
from unittest import mock

import cpp_kernels
import torch
from draft import share_storage
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.fx_passes import post_grad
from torch._inductor.scheduler import SchedulerNode
from torch.utils._ordered_set import OrderedSet
from vocabulary import Draw

import fx_fusion

CRASH = "crash"
# Of a tensor's largest value. Inductor skips roundings to 16 bits that eager makes.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 4e-2

_DYNAMO = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
_INDUCTOR = {"fx_graph_cache": False, "triton.autotune_pointwise": False}


_STEPS = 2  # of training, whose gradients accumulate


@dataclass(frozen=True)
class Difference:
    """What is wrong in one place. If that is its values, they are kept, as lists that pickle."""

    why: str
    values: list | None = None
    tolerance: float = 0

    def is_like(self, other):
        if self.values is None or other.values is None:
            return (self.why, self.values) == (other.why, other.values)
        own, others = (torch.tensor(each.values, dtype=torch.float64) for each in (self, other))
        return _error(own, others) <= self.tolerance


@dataclass
class Outcome:
    """What became of one program. A difference is keyed by its place, such as "values of t3"."""

    differences: dict[str, Difference] = field(default_factory=dict)
    fused: set[str] = field(default_factory=set)


def crash(kind, details=""):
    """Two crashes are alike if they are of one kind."""
    return Outcome({CRASH: Crash(f"{kind}: {details}")})


class Crash(Difference):
    def is_like(self, other):
        return self.why.partition(":")[0] == other.why.partition(":")[0]


@dataclass
class Observed:
    """What a caller can see after one call."""

    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)


def compare(programs, backend, device):
    """An outcome for each program. They all have one mode."""
    outcomes = {program.name: Outcome() for program in programs}
    try:
        wanted = [observe_eager(program, device) for program in programs]
        with _compiling(outcomes):
            got = _observe(programs, device, backend)
        for program, ours, eagers in zip(programs, got, wanted, strict=True):
            tolerance = _TOLERANCE_IN_16_BITS if "f16" in program.source else _TOLERANCE
            for call, pair in enumerate(zip(ours, eagers, strict=True)):
                found = {f"{at} in call {call}": why for at, why in differences(*pair, tolerance)}
                outcomes[program.name].differences.update(found)
    except Exception as error:  # whatever it is, stock Inductor is asked about it next
        kind = type(getattr(error, "inner_exception", error)).__name__
        return [crash(kind, " ".join(str(error).split())[:400]) for _ in programs]
    return list(outcomes.values())


def observe_eager(program, device):
    return _observe([program], device, backend=None)[0]


def differences(got, want, tolerance):
    """Pairs of a place and what is wrong there."""
    tensors, eagers = ({**each.inputs, **each.outputs, **each.gradients} for each in (got, want))
    for name, eager in eagers.items():
        own = tensors[name]
        if _kind(own) != _kind(eager):
            yield f"kind of {name}", Difference(f"{_kind(own)}, not {_kind(eager)}")
            continue
        is_exact = not own.is_floating_point() and own.dtype != torch.int8
        limit = 0 if is_exact else tolerance + _one_code(eager)
        if not (error := _error(own, eager)) <= limit:
            why = f"off by {error:.2g} of the largest"
            yield f"values of {name}", Difference(why, own.double().tolist(), limit)
        if name not in want.gradients and _strides(own) != _strides(eager):
            yield f"strides of {name}", Difference(f"{_strides(own)}, not {_strides(eager)}")
        if own.requires_grad != eager.requires_grad:
            yield f"history of {name}", Difference(f"requires_grad is {own.requires_grad}")
    for first, second in itertools.combinations(eagers, 2):
        # Autograd may keep the parts of one tensor as several gradients, if they are disjoint.
        share = overlap if second in want.gradients else share_storage
        shares = share(tensors[first], tensors[second])
        if shares != share(eagers[first], eagers[second]):
            yield f"aliasing of {first} and {second}", Difference("joined" if shares else "parted")


def _one_code(x):
    """By which a rounding may differ, as a share of the largest value."""
    if x.dtype == torch.int8:
        return 1 / max(float(x.float().abs().max()), 1)
    return 32 / 448 if x.dtype == torch.float8_e4m3fn else 0


def overlap(first, second):
    """Of their first and last bytes."""
    starts = [each.data_ptr() for each in (first, second)]
    ends = [
        x.data_ptr()
        + x.itemsize * sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        for x in (first, second)
    ]
    return share_storage(first, second) and max(starts) <= min(ends)


def _kind(tensor):
    return tensor.dtype, list(tensor.shape)


def _error(got, want):
    """As a share of the largest value. It is infinite unless infinities and NaN lie alike."""
    got, want = got.detach().double(), want.detach().double()
    finite = want.isfinite()
    if got.shape != want.shape or not torch.allclose(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = got.where(finite, 0), want.where(finite, 0)
    return float((got - want).abs().nan_to_num(math.inf).max() / want.abs().max().clamp_min(1))


def _strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _observe(programs, device, backend):
    """For each program, what each of its calls gave."""
    mode = programs[0].mode
    functions, makers = zip(*(program.define() for program in programs), strict=True)

    def graph(arguments):
        return [function(*args) for function, args in zip(functions, arguments, strict=True)]

    if backend:
        dynamic = {"static": False, "marked": None, "dynamic": True}[mode.sizes]
        graph = torch.compile(graph, backend=backend, fullgraph=True, dynamic=dynamic)
    calls = []
    for seed, call in enumerate(mode.calls):
        arguments = [make(Draw(seed, device), *call) for make in makers]
        if backend and mode.sizes == "marked":
            for make, args in zip(makers, arguments, strict=True):
                _mark_tokens(args, make(Draw(), *call._replace(tokens=call.tokens + 4)))
        with torch.set_grad_enabled(mode.gradients):
            for step in range(_STEPS if mode.gradients else 1):
                observed = list(map(_named, programs, arguments, graph(arguments)))
                _backward(observed, step, device)
        for each in observed:
            _add_clipped_gradients(each)
        calls.append(observed)
    return list(zip(*calls, strict=True))


def _mark_tokens(args, longer_args):
    for tensor, longer in zip(args, longer_args, strict=True):
        for dim in range(tensor.dim()):
            if tensor.shape[dim] != longer.shape[dim]:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _named(program, args, results):
    inputs = {name: tensor for (name, _), tensor in zip(program.inputs, args, strict=True)}
    names = (f"output {number} ({name})" for number, name in enumerate(program.outputs))
    return Observed(inputs, dict(zip(names, results, strict=True)))


def _backward(observed, step, device):
    """One for all, as they are one graph."""
    outputs = [y for each in observed for y in each.outputs.values() if y.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [Draw(step, device)(y.shape, y.dtype) for y in outputs])


def _add_clipped_gradients(observed):
    """Clipping writes to each in turn. The norm is given, so that no error spreads."""
    leaves = {name: x for name, x in observed.inputs.items() if x.requires_grad and x.is_leaf}
    torch.nn.utils.clip_grads_with_norm_(leaves.values(), 1.0, total_norm=torch.tensor(2.0))
    for name, x in leaves.items():
        gradient = torch.zeros_like(x) if x.grad is None else x.grad
        observed.gradients[f"the gradient of {name}"] = gradient


def _passes_as_on_a_gpu():
    """torch 2.16 merges equal casts, but of GPU tensors alone."""
    if not (merge := getattr(post_grad, "reuse_dtype_conversions", None)):
        return contextlib.nullcontext()
    everywhere = mock.patch.object(post_grad, "is_gpu", lambda device: True)(merge)
    return mock.patch.object(post_grad, merge.__name__, everywhere)


def _order_as_on_a_gpu():
    """As torch 2.11's C++ backend fuses loops, it forgets that a write waits for its readers."""
    stock = SchedulerNode.recompute_size_and_body

    def keeping_the_order(node, *args, **kwargs):
        waits = OrderedSet(x for x in node.read_writes.reads if isinstance(x, WeakDep | StarDep))
        stock(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(waits).rename(node.mutation_renames))

    mended = keeping_the_order if torch.__version__ < "2.12" else stock
    return mock.patch.object(SchedulerNode, stock.__name__, mended)


@contextlib.contextmanager
def _compiling(outcomes):
    def note_fused_ops(graph):
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "fx_fusion":
                for name in re.findall(r'File "<(\w+)>"', node.meta.get("stack_trace") or ""):
                    outcomes[name].fused.add(node.target.__name__.removesuffix(".default"))

    torch.compiler.reset()
    with (
        fx_fusion.config.patch(devices=("cuda", "cpu")),
        torch._dynamo.config.patch(_DYNAMO),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(_INDUCTOR | {"post_grad_custom_post_pass": note_fused_ops}),
        _passes_as_on_a_gpu(),
        _order_as_on_a_gpu(),
        cpp_kernels.built_together(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message=".*fx_fusion")  # falling back is a failure
        yield
