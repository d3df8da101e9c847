"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import array
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver
from torch import Tensor

from fx_fusion._runtime import nvrtc
from fx_fusion._runtime.program import Launch, Submit
from fx_fusion._torch import raw_stream_getter

_EARLY_LAUNCH_ARCH = 90  # as in `wait_for_earlier_kernels`
_DRIVER_API = 11080  # the first with cuLaunchKernelEx


class Launcher:
    """A launch that is ready but for its addresses. Several threads may use it at once.

    The thread's current context must be on the device, as in Inductor's code.
    """

    def __init__(self, launch: Launch, device: int) -> None:
        self._name, self._device = launch.name, device
        self._config, self._stream = _configuration(launch, device), 0
        self._current_stream = raw_stream_getter()
        self._words = array.array("q", launch.words)
        self._parameters = ctypes.c_void_p(self._words.buffer_info()[0])
        function = int(_load(launch.source, launch.name, device))
        arguments = self._config.getPtr(), function, ctypes.addressof(self._parameters), None
        self._start = functools.partial(
            _launch_kernel(), *map(ctypes.c_void_p.from_param, arguments)
        )
        self._lock = threading.Lock()

    def submit(self, tensors: Sequence[Tensor], offsets: Sequence[int], zero_bits: int = 0) -> bool:
        """Gives the kernel each tensor's address plus its offset in bytes.

        False, with nothing launched, if a tensor's address has one of `zero_bits`.
        """
        # Between matmuls the caches are cold, and each further builtin or call costs a microsecond.
        words, at, bits = self._words, 0, 0
        with self._lock:
            for tensor in tensors:
                address = tensor.data_ptr()
                words[at] = address + offsets[at]
                bits |= address
                at += 1
            if bits & zero_bits:
                return False
            if (stream := self._current_stream(self._device)) != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            if status := self._start():
                name = driver.CUresult(status).name
                raise RuntimeError(f"fx_fusion: launching {self._name} failed with {name}")
        return True


def on_device(device: int, submit: Submit, tensors: list[Tensor]) -> None:
    """Submits from any thread, whatever its current context is."""
    context, current = _primary_context(device), int(driver.cuCtxGetCurrent()[1] or 0)
    # A green context has a default stream of its own, which pushing ours would leave.
    if current == context or (current and int(*_call("cuCtxGetDevice")) == device):
        submit(tensors, [0] * len(tensors))
    else:  # another device is current, or this thread has not used CUDA yet
        with _inside(context):
            submit(tensors, [0] * len(tensors))


def driver_version() -> str:
    (version,) = _call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def _launch_kernel() -> Callable[..., int]:
    """The driver's own function. Between matmuls, the binding's code is cold and slow."""
    flags = int(driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    address, _ = _call("cuGetProcAddress", b"cuLaunchKernelEx", _DRIVER_API, flags)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def _configuration(launch: Launch, device: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    if nvrtc.arch_of(device) >= _EARLY_LAUNCH_ARCH:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


@functools.cache
def _load(source: str, name: str, device: int) -> Any:
    arch = nvrtc.arch_of(device)
    if arch < nvrtc.OLDEST_ARCH:
        raise RuntimeError(f"fx_fusion: expected sm_{nvrtc.OLDEST_ARCH} or later, got sm_{arch}")
    image = nvrtc.build(source, arch)
    with _inside(_primary_context(device)):
        (module,) = _call("cuModuleLoadData", image)
        (function,) = _call("cuModuleGetFunction", module, name.encode())
    return function


@functools.cache
def _primary_context(device: int) -> int:
    (handle,) = _call("cuDeviceGet", device)
    return int(_call("cuDevicePrimaryCtxRetain", handle)[0])


@contextlib.contextmanager
def _inside(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", driver.CUcontext(context))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def _call(name: str, *args: Any) -> list[Any]:
    status, *results = getattr(driver, name)(*args)
    if status:
        raise RuntimeError(f"fx_fusion: {name} failed with {status.name}")
    return results
