"""Ways to run a function through the backend and to look at what it became."""

import re
from dataclasses import dataclass

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import fx_fusion

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# One of our ops in generated code: through the dispatcher, as a launch, or as library calls.
OUR_CALL = (
    r"torch\.ops\.fx_fusion\.(\w+)\.default\(|fx_fusion_(\w+)_\d+\.launch\(|# fx_fusion::(\w+)"
)


def everywhere(**flags):
    """The config under which the CPU fuses too, on the reference ops."""
    return fx_fusion.config.patch(**{"devices": ("cuda", "cpu"), **flags})


@dataclass
class Compiled:
    output: object
    code: str

    @property
    def ops(self):
        """Our ops in the generated code, in order, such as `["adaln", "norm_rope_"]`."""
        lines = [line for line in self.code.splitlines() if not line.lstrip().startswith("#")]
        return ["".join(groups) for groups in re.findall(OUR_CALL, "\n".join(lines))]


def run_compiled(model, *args, compile_options=None, **kwargs):
    """Compiles with real Inductor and runs once."""
    with everywhere(), torch.no_grad():
        compiled = torch.compile(model, backend="fx_fusion", **(compile_options or {}))
        output, sources = run_and_get_code(lambda: compiled(*args, **kwargs))
    return Compiled(output, "\n".join(sources))


def first_call(function, *args, **options):
    """The compiled function, for more calls, and what its first call gave."""
    compiled = torch.compile(function, backend="fx_fusion", **options)
    output, sources = run_and_get_code(lambda: compiled(*args))
    return compiled, Compiled(output, "\n".join(sources))


def relative_error(got, want):
    """Over all float tensors of two like structures."""
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    pairs = [(a.double(), b.double()) for a, b in pairs if a.is_floating_point()]
    return (
        (sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs))
        .sqrt()
        .item()
    )


def ops_called(function, *args):
    """Our ops that a call runs, for code that cannot be read.

    A direct launch shows under its op's name. Matmuls that bypass their op do not show.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        function(*args)
    names = [event.name for event in trace.events()]
    return [name.removeprefix("fx_fusion::") for name in names if name.startswith("fx_fusion::")]
