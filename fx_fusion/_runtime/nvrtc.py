"""CUDA source to a loadable image, through NVRTC. This needs neither a GPU nor a toolkit."""

import functools
from pathlib import Path
from typing import Any

import torch

from fx_fusion._runtime import disk_cache
from fx_fusion._sources import folder

INCLUDE_DIR = folder("csrc")
OLDEST_ARCH = 80  # the first with bf16 conversions


@functools.cache
def why_unavailable() -> str | None:
    """Why this installation cannot compile kernels, or None if it can."""
    if torch.version.hip is not None:
        return "this torch is built for ROCm, and the kernels are CUDA"
    if torch.version.cuda is None:
        return "this torch is built without CUDA"
    try:
        version()
    except Exception as error:  # the bindings raise several unrelated types for a missing library
        return f"NVRTC could not be loaded through the cuda-bindings package ({error})"
    return None


def version() -> tuple[int, ...]:
    return tuple(_call("nvrtcVersion"))


def arch_of(device: torch.device | int) -> int:
    """The compute capability, such as 90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def target_for(arch: int) -> str:
    """Machine code for a chip that NVRTC knows; otherwise the newest PTX that the chip can take."""
    (known,) = _call("nvrtcGetSupportedArchs")
    if arch in known:
        return f"sm_{arch}"
    return f"compute_{max(each for each in known if each < arch)}"


def build(source: str, arch: int) -> bytes:
    """The image of `source` for compute capability `arch`, from the disk cache if it is there."""
    target = target_for(arch)
    key = "\0".join((source, target, str(version()), _sources()))
    return disk_cache.get(key, lambda: compile_source(source, target)[0])


def compile_source(source: str, target: str, *extra_options: str) -> tuple[bytes, str]:
    """The cubin or PTX, and the compiler's log."""
    options = [f"--gpu-architecture={target}", "--std=c++17", f"-I{INCLUDE_DIR}", *extra_options]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"fx_fusion.cu", 0, [], [])
    try:
        encoded = [option.encode() for option in options]
        (status,) = _bindings().nvrtcCompileProgram(program, len(encoded), encoded)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"fx_fusion: NVRTC failed for {target}:\n{log}\n{source}")
        return _read(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _sources() -> str:
    """All that shapes an image besides its own source: the headers, and this file's options."""
    files = [*sorted(INCLUDE_DIR.rglob("*.cuh")), Path(__file__)]
    return "\0".join(file.read_text(encoding="utf-8") for file in files)


def _read(program: Any, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _call(name: str, *args: Any) -> list[Any]:
    status, *results = getattr(_bindings(), name)(*args)
    if status:
        raise RuntimeError(f"fx_fusion: {name} failed with {status.name}")
    return results


def _bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc
