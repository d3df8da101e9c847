"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import array
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from fx_fusion._runtime import nvrtc
from fx_fusion._runtime.program import Launch
from fx_fusion._runtime.shortcut import DriverCall
from fx_fusion._torch.tensors import raw_stream_getter

_EARLY_LAUNCH_ARCH = 90  # as in `wait_for_earlier_kernels`
_DRIVER_API = 11080  # the first with cuLaunchKernelEx


class Launcher:
    """A launch that is ready but for its addresses, which are the first of its words.

    The thread's current context must be on the device, as it is in Inductor's code.
    """

    def __init__(self, launch: Launch, device: int) -> None:
        self._name, self._config = launch.name, _configuration(launch, device)
        self._device, self._stream, self._current_stream = device, 0, raw_stream_getter()
        self._words, self._lock = array.array("Q", launch.words), threading.Lock()
        self._parameters = ctypes.c_void_p(self._words.buffer_info()[0])
        self._arguments = self._config.getPtr(), int(_load(launch.source, launch.name, device))
        arguments = *self._arguments, ctypes.addressof(self._parameters), None
        launch_kernel = ctypes.CFUNCTYPE(ctypes.c_int)(_launch_kernel())
        self._start = functools.partial(launch_kernel, *map(ctypes.c_void_p.from_param, arguments))

    def driver_call(self) -> DriverCall:
        where = self._device, self._current_stream
        return DriverCall(_launch_kernel(), *self._arguments, self._words, *where, self._config)

    def submit(self, pointers: list[int]) -> None:
        """Launches on the current stream."""
        stream = self._current_stream(self._device)
        with self._lock:
            if stream != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            for at, pointer in enumerate(pointers):
                self._words[at] = pointer
            status = self._start()
        if status:
            name = driver.CUresult(status).name
            raise RuntimeError(f"fx_fusion: launching {self._name} failed with {name}")

    def submit_from_anywhere(self, pointers: list[int]) -> None:
        """The same, whatever the thread's current context is."""
        context, current = _primary_context(self._device), int(driver.cuCtxGetCurrent()[1] or 0)
        # A green context has a default stream of its own, which pushing ours would leave.
        if current == context or (current and int(*_call("cuCtxGetDevice")) == self._device):
            self.submit(pointers)
        else:  # another device is current, or this thread has not used CUDA yet
            with _inside(context):
                self.submit(pointers)


def driver_version() -> str:
    (version,) = _call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def _launch_kernel() -> int:
    """The address of the driver's own function. The binding around it is slow."""
    flags = int(driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    address, _ = _call("cuGetProcAddress", b"cuLaunchKernelEx", _DRIVER_API, flags)
    return int(address)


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
