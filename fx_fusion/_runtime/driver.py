"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cuda.bindings import driver

from fx_fusion._runtime import nvrtc
from fx_fusion._runtime.program import Launch
from fx_fusion._torch import current_raw_stream

_EARLY_LAUNCH_ARCH = 90  # as in `wait_for_earlier_kernels`
_DRIVER_API = 11080  # the first with cuLaunchKernelEx


class Launcher:
    """A launch that is ready but for its addresses. Several threads may use it at once."""

    def __init__(self, launch: Launch, device: int) -> None:
        self._name = launch.name
        self._config, self._stream = _configuration(launch, device), 0
        self._device = device
        self._words = (ctypes.c_int64 * len(launch.words))(*launch.words)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._words))
        self._fill = struct.Struct(f"{launch.pointers}Q").pack_into
        function = int(_load(launch.source, launch.name, device))
        arguments = self._config.getPtr(), function, ctypes.addressof(self._parameters), None
        self._start = functools.partial(_launch_kernel(), *map(ctypes.c_void_p, arguments))
        self._lock = threading.Lock()

    def submit(self, pointers: Iterable[int]) -> None:
        """The thread's current context must be on the device, as in Inductor's code."""
        stream = current_raw_stream(self._device)
        with self._lock:
            if stream != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            self._fill(self._words, 0, *pointers)
            status = self._start()
        if status:
            name = driver.CUresult(status).name
            raise RuntimeError(f"fx_fusion: launching {self._name} failed with {name}")


def on_device(device: int, submit: Callable[[list[int]], None], pointers: list[int]) -> None:
    """Submits from any thread, whatever its current context is."""
    context, current = _primary_context(device), int(driver.cuCtxGetCurrent()[1] or 0)
    # A green context has a default stream of its own, which pushing ours would leave.
    if current == context or (current and int(*_call("cuCtxGetDevice")) == device):
        submit(pointers)
    else:  # another device is current, or this thread has not used CUDA yet
        with _inside(context):
            submit(pointers)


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
