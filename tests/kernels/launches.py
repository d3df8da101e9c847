"""Gets at the launch that a call of an op would make on a GPU."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fx_fusion._fusions.winograd.op import convolve, winograd
from fx_fusion._fusions.winograd.steps import Step
from fx_fusion._library.family import OPS, Op

# Shared by all calls, as the registered ones are, so that a stale plan would show.
_OPS = {
    getattr(torch.ops.fx_fusion, name).default: Op(op.family, op.in_place)
    for name, op in OPS.items()
}


class Launches(TorchDispatchMode):
    """Within it, the fused ops call `execute(launch, tensors)` in place of the CUDA driver."""

    def __init__(self, execute):
        super().__init__()
        self._execute = execute

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is winograd:
            with mock.patch.object(Step, "start", lambda x, xs, _: self._execute(x.launch(), xs)):
                return convolve(*args)
        if func not in _OPS:
            return func(*args, **(kwargs or {}))
        inputs, operands, form = args
        plan, _ = _OPS[func].plan(inputs, operands, form)
        fresh = [
            result.fill_(torch.nan if result.is_floating_point() else 99)
            for result in plan.allocate()
        ]
        if any(x.numel() for x in inputs):
            self._execute(plan.launch(), [*inputs, *operands, *fresh])
        return fresh if func._schema.returns else None


def launches_of(function):
    """The launches that `function` makes. None of them runs."""
    launches = []
    with Launches(lambda launch, tensors: launches.append(launch)):
        function()
    return launches
