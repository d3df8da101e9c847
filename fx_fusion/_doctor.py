"""Says what is installed, and runs each kernel against its reference on each GPU."""

import importlib
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from fx_fusion._fusions.fusion import FUSIONS
from fx_fusion._fusions.kernel import KernelFusion
from fx_fusion._runtime import disk_cache, nvrtc, refusals

_Draw = Callable[..., Tensor]

_NO_CUDA = "Install a CUDA build of torch; https://pytorch.org/get-started has the command."
_NO_GPU = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver supports torch's CUDA."
_OLD_GPU = f"Use a GPU of sm_{nvrtc.OLDEST_ARCH} or later."
_FAILED = (
    "If loading a kernel failed, update the driver to the CUDA version of NVRTC. Otherwise report "
    "this output as a bug, and compile without fx_fusion until it is fixed."
)


def doctor() -> bool:
    """Prints the findings, and returns whether every kernel ran and was right."""
    unavailable = nvrtc.why_unavailable()
    _show("torch", torch.__version__)
    _show("NVRTC", unavailable or ".".join(map(str, nvrtc.version())))
    _show("cache", disk_cache.directory())
    if unavailable or not torch.cuda.is_available():
        _show("GPU", torch.cuda.get_device_name() if torch.cuda.is_available() else "none found")
        print(f"No kernel ran. {_how_to_get_nvrtc() if unavailable else _NO_GPU}")
        return False

    from fx_fusion._runtime.driver import driver_version  # imports CUDA, which a CPU torch lacks

    _show("driver", f"CUDA {driver_version()}")
    verdicts = [_check_gpu(index) for index in range(torch.cuda.device_count())]
    return all(verdicts)


def check_kernels(device: str) -> bool:
    healthy = True
    for name, call in ((x.flag, x.example) for x in FUSIONS if isinstance(x, KernelFusion)):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            verdict = "ok"
            try:
                with refusals.raising():
                    got, want = (call(_drawer(each, dtype)).cpu() for each in (device, "cpu"))
                torch.testing.assert_close(got, want)
            except Exception as error:  # whatever it is, the user needs to see it and the rest
                verdict, healthy = f"FAILED: {error}", False
            _show("", f"{name} in {dtype}: {verdict}")
    print("All kernels match their references." if healthy else _FAILED)
    return healthy


def _how_to_get_nvrtc() -> str:
    if torch.version.cuda is None or torch.version.hip is not None:
        return _NO_CUDA
    major, minor, *_ = torch.version.cuda.split(".")
    packages = [f"cuda-bindings=={major}.*"]
    try:
        importlib.import_module("cuda.bindings.nvrtc")
    except ImportError:
        cause = "torch brings cuda-bindings only in its Linux wheels"
    else:
        cause = f"cuda-bindings finds no NVRTC, or is not for torch's CUDA {major}"
        library = "nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc"
        packages.append(f"{library}=={major}.{minor}.*")
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    quoted = " ".join(f'"{each}"' for each in packages)
    return f"{cause}. Run:\n  {python} -m pip install {quoted}"


def _check_gpu(index: int) -> bool:
    arch = nvrtc.arch_of(index)
    _show(f"GPU {index}", f"{torch.cuda.get_device_name(index)}, sm_{arch}")
    if arch < nvrtc.OLDEST_ARCH:
        print(f"No kernel ran. {_OLD_GPU}")
        return False
    return check_kernels(f"cuda:{index}")


def _drawer(device: str, dtype: torch.dtype) -> _Draw:
    """Draws the same numbers on every device."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _show(label: str, value: object) -> None:
    print(f"{label:8}{value}")
