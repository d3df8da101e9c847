"""Gives the CPU the code that a GPU gets, with the reference in place of each kernel."""

import contextlib
import ctypes
from unittest import mock

import torch

from fx_fusion._forms.form import map_tensors
from fx_fusion._library.family import Plan
from fx_fusion._runtime.shortcut import DriverCall
from fx_fusion._torch import lowering

_PARAMETERS = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
_LAUNCH_KERNEL = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, _PARAMETERS, ctypes.c_void_p
)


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
    def __init__(self, plan):
        self.plan = plan

    def driver_call(self):
        return driver_call(self.start, [0] * (len(self.plan.layouts) + len(self.plan.fresh)))

    def start(self, words, _config):
        try:
            self.submit(words)
        except Exception:
            return 1  # so that the launch is made again, where it can raise
        return 0

    def submit(self, addresses):
        _launch(self.plan, addresses)


def driver_call(start, words, config=None, current_stream=lambda device: 0):
    """With `start(words, the address of a configuration)` in place of the driver."""
    blank = ctypes.create_string_buffer(64)

    @_LAUNCH_KERNEL
    def launch_kernel(config, _function, parameters, _extra):
        return start(parameters[0][: len(words)], config)

    function = ctypes.cast(launch_kernel, ctypes.c_void_p).value
    config = config or ctypes.addressof(blank)
    return DriverCall(function, config, 0, words, 0, current_stream, (blank, launch_kernel))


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
