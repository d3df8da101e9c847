"""Compiles programs as one graph, and says where each differs from eager."""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
from dataclasses import dataclass, field

import cpp_kernels
import torch
from draft import share_storage
from vocabulary import Draw

import fx_fusion

CRASH = "crash"
# Of a tensor's largest value. Inductor skips roundings to 16 bits that eager makes.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 4e-2

_DYNAMO = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
_INDUCTOR = {"fx_graph_cache": False, "triton.autotune_pointwise": False}


@dataclass
class Outcome:
    """What became of one program. A difference is keyed by its place, such as "values of t3"."""

    differences: dict[str, str] = field(default_factory=dict)
    fused: set[str] = field(default_factory=set)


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
            for pair in zip(ours, eagers, strict=True):
                outcomes[program.name].differences.update(differences(*pair, tolerance))
    except Exception as error:  # whatever it is, stock Inductor is asked about it next
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        return [Outcome({CRASH: summary}) for _ in programs]
    return list(outcomes.values())


def observe_eager(program, device):
    return _observe([program], device, backend=None)[0]


def differences(got, want, tolerance):
    """Pairs of a place and what is wrong there."""
    tensors, eagers = ({**each.inputs, **each.outputs, **each.gradients} for each in (got, want))
    for name, eager in eagers.items():
        if why := _why_values_differ(tensors[name], eager, tolerance):
            yield f"values of {name}", why
        elif name not in want.gradients and _strides(tensors[name]) != _strides(eager):
            yield f"strides of {name}", f"{tensors[name].stride()}, not {eager.stride()}"
    for first, second in itertools.combinations([*want.inputs, *want.outputs], 2):
        shares = share_storage(tensors[first], tensors[second])
        if shares != share_storage(eagers[first], eagers[second]):
            yield f"aliasing of {first} and {second}", "joined" if shares else "parted"


def _why_values_differ(got, want, tolerance):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
    limit = tolerance if want.is_floating_point() else 0
    got, want = got.detach().double(), want.detach().double()
    error = float((got - want).abs().max() / want.abs().max().clamp_min(1))
    return None if error <= limit else f"off by {error:.2g} of the largest"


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
            observed = list(map(_named, programs, arguments, graph(arguments)))
            _add_gradients(observed, device)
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


def _add_gradients(observed, device):
    """One backward for all, as they are one graph."""
    leaves = [
        (each, name, x)
        for each in observed
        for name, x in each.inputs.items()
        if x.requires_grad and x.is_leaf
    ]
    outputs = [y for each in observed for y in each.outputs.values() if y.requires_grad]
    if outputs:
        incoming = [Draw(device=device)(y.shape, y.dtype) for y in outputs]
        torch.autograd.backward(outputs, incoming)
    for each, name, x in leaves:
        each.gradients[f"the gradient of {name}"] = (
            torch.zeros_like(x) if x.grad is None else x.grad
        )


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
        cpp_kernels.built_together(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message=".*fx_fusion")  # falling back is a failure
        yield
