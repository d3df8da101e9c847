"""Loads and launches kernels through the CUDA driver, on torch's current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from cuda.bindings import driver

from fx_fusion._runtime import nvrtc
from fx_fusion._runtime.program import Launch
from fx_fusion._torch import current_raw_stream

_EARLY_LAUNCH_ARCH = 90  # as in `wait_for_earlier_kernels`


class Launcher:
    """A launch that is ready but for its addresses. Several threads may call it at once."""

    def __init__(self, launch: Launch, device: int) -> None:
        self._name = launch.name
        self._config, self._stream = _configuration(launch, device), 0
        self._device = device
        self._context = _primary_context(device)
        self._function = _load(launch.source, launch.name, device)
        self._words = (ctypes.c_int64 * len(launch.words))(*launch.words)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._words))
        self._parameters_at = ctypes.addressof(self._parameters)
        self._fill = struct.Struct(f"{launch.pointers}Q").pack_into
        self._lock = threading.Lock()

    def __call__(self, pointers: Iterable[int]) -> None:
        current = int(driver.cuCtxGetCurrent()[1] or 0)
        # A green context has a default stream of its own, which pushing ours would leave.
        if current == self._context or (current and int(*_call("cuCtxGetDevice")) == self._device):
            self._submit(pointers)
        else:  # another device is current, or this thread has not used CUDA yet
            with _inside(self._context):
                self._submit(pointers)

    def _submit(self, pointers: Iterable[int]) -> None:
        stream = current_raw_stream(self._device)
        with self._lock:
            if stream != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            self._fill(self._words, 0, *pointers)
            (status,) = driver.cuLaunchKernelEx(
                self._config, self._function, self._parameters_at, 0
            )
        if status:
            raise RuntimeError(f"fx_fusion: launching {self._name} failed with {status.name}")


def driver_version() -> str:
    (version,) = _call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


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
