"""Gives the CPU the code that a GPU gets, with the reference in place of each kernel."""

import contextlib
import ctypes
import threading
from unittest import mock

import torch

from fx_fusion._forms import map_tensors
from fx_fusion._inductor import lowering
from fx_fusion._library.family import Plan


def directly(device):
    return direct_on_cpu() if device == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def direct_on_cpu():
    launcher = property(Launcher)
    with (
        mock.patch.object(lowering, "_DIRECT_DEVICES", ("cpu",)),
        mock.patch.object(Plan, "launcher", launcher),
        torch.compiler.config.patch(cache_key_tag="direct"),
    ):
        yield


class Launcher:
    device = stream = 0

    def __init__(self, plan):
        self.plan, self.lock = plan, threading.Lock()
        self.words = [0] * (len(plan.layouts) + len(plan.fresh))

    def current_stream(self, device):
        return 0

    def start(self):
        self.submit(self.words)
        return 0

    def submit(self, addresses):
        _launch(self.plan, addresses)


def _launch(plan, addresses):
    """Like a kernel, it knows only its plan and the addresses."""
    assert len(addresses) == len(plan.layouts) + len(plan.fresh)

    def tensor_at(layout, _field=None):
        if 0 in layout.shape:
            return torch.empty(layout.shape, dtype=layout.dtype)
        assert addresses[layout.slot] % layout.alignment == 0, f"{layout.name} is misaligned"
        start = addresses[layout.slot] + layout.offset * layout.dtype.itemsize
        memory = (ctypes.c_char * layout.byte_span()).from_address(start)
        return torch.frombuffer(memory, dtype=layout.dtype).as_strided(layout.shape, layout.strides)

    values = plan.family.reference(map_tensors(plan.form, tensor_at))
    for outputs, pieces in zip(plan.outputs, values, strict=True):
        for output, value in zip(outputs, pieces, strict=True):
            tensor_at(output).copy_(value)
