"""Where the kernels can run."""

import functools
import warnings
from collections.abc import Sequence

import torch

from fx_fusion._config import Settings
from fx_fusion._runtime import nvrtc


def why_unable(device: torch.device, settings: Settings) -> str | None:
    if settings.devices is None:
        return None
    if device.type not in settings.devices:
        return (
            f"the tensors are on {device.type}, and fx_fusion.config.devices is {settings.devices}"
        )
    if device.type != "cuda":
        return None
    if torch.version.hip is None and torch.cuda.is_available():
        arch = nvrtc.arch_of(device)
        if arch < nvrtc.OLDEST_ARCH:
            return f"the GPU is sm_{arch}, and the kernels start at sm_{nvrtc.OLDEST_ARCH}"
    reason = nvrtc.why_unavailable()
    return reason and f"{reason}; `python -m fx_fusion doctor` says what to install"


def warn_if_unable(tensors: Sequence[torch.Tensor], settings: Settings) -> None:
    devices = {tensor.device for tensor in tensors if tensor.dim() > 0}
    reasons = [why_unable(device, settings) for device in sorted(devices, key=str)]
    # A GPU model may well have a graph or two on the CPU, which is not worth a warning.
    is_expected = torch.cuda.is_initialized() and all(each.type == "cpu" for each in devices)
    if reasons and all(reasons) and not is_expected:
        _warn_once(str(reasons[-1]))


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fx_fusion is compiling with stock Inductor: {reason}", stacklevel=2)
