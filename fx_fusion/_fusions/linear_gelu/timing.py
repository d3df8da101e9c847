"""Whether cuBLASLt's GELU epilogue pays on this card. On some it is slower than two kernels."""

from typing import Any

import torch
from torch.fx import Node

from fx_fusion._fusions.linear_gelu.op import linear_gelu
from fx_fusion._runtime import disk_cache, nvrtc
from fx_fusion._torch import inductor
from fx_fusion._torch.graphs import example_size, on_real_tensors
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import as_size

_KNOWN_TO_PAY = 90


def why_slower(x: Node, weight: Node) -> str | None:
    device = nodes.value(x).device
    card = _card(device)
    if card is None:
        return None
    if inductor.config.deterministic or torch.are_deterministic_algorithms_enabled():
        return "on this card it must be timed first, which deterministic mode rules out"
    sizes = tuple(map(example_size, (*nodes.shape(x), nodes.shape(weight)[1])))
    if not all(sizes):
        return "on this card it must be timed first, and its sizes depend on data"
    case: Any = (*sizes, nodes.dtype(x), as_size(nodes.value(weight).stride(0)) == 1)

    def verdict() -> bytes:
        fused, apart = _times(device, *case)
        return b"pays" if fused < apart else b"slower"

    try:
        pays = disk_cache.get(f"linear_gelu {card} {torch.__version__} {case}", verdict) == b"pays"
    except torch.OutOfMemoryError:
        return "on this card it must be timed first, and there was no memory for that"
    return None if pays else "on this card the epilogue was timed, and is slower than two kernels"


def _card(device: torch.device) -> str | None:
    """The name of a card that needs timing."""
    is_real = device.type == "cuda" and torch.cuda.is_available()
    if not is_real or nvrtc.arch_of(device) == _KNOWN_TO_PAY:
        return None
    return torch.cuda.get_device_name(device)


def _times(
    device: torch.device, rows: int, inputs: int, outputs: int, dtype: torch.dtype, is_linear: bool
) -> tuple[float, float]:
    """With the epilogue, and without. `is_linear` says that the weight lies as `nn.Linear`'s."""
    with on_real_tensors(), torch.cuda.device(device):
        generator = torch.Generator(device)  # the user's random numbers must not change
        bias, x, weight = (
            torch.randn(shape, generator=generator, dtype=dtype, device=device)
            for shape in ((outputs,), (rows, inputs), (inputs, outputs))
        )
        weight = weight.view(outputs, inputs).T if is_linear else weight

        def apart() -> None:
            torch.ops.aten.gelu_(torch.addmm(bias, x, weight), approximate="tanh")

        return inductor.time_on_gpu(lambda: linear_gelu(bias, x, weight)), inductor.time_on_gpu(
            apart
        )
