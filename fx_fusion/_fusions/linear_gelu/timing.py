"""Whether cuBLASLt's GELU epilogue pays on this card. On some it is slower than two kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._fusions import timing
from fx_fusion._fusions.linear_gelu.op import linear_gelu
from fx_fusion._runtime import nvrtc
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import as_size

_KNOWN_TO_PAY = 90


def why_slower(x: Node, weight: Node) -> str | None:
    if not _needs_timing(device := nodes.value(x).device):
        return None
    sizes = tuple(map(example_size, (*nodes.shape(x), nodes.shape(weight)[1])))
    is_linear = as_size(nodes.value(weight).stride(0)) == 1
    try:
        fused, apart = timing.times(_with_and_without, device, nodes.dtype(x), sizes, is_linear)
    except timing.Untimed as untimed:
        return str(untimed)
    slower = "on this card the epilogue was timed, and is slower than two kernels"
    return None if fused < apart else slower


def _needs_timing(device: torch.device) -> bool:
    return bool(timing.card_of(device)) and nvrtc.arch_of(device) != _KNOWN_TO_PAY


def _with_and_without(
    draw: Callable[..., torch.Tensor], sizes: tuple[int, ...], is_linear: bool
) -> Iterator[Callable[[], Any]]:
    """`is_linear` says that the weight lies as `nn.Linear`'s."""
    rows, inputs, outputs = sizes
    bias, x = draw(outputs), draw(rows, inputs)
    weight = draw(outputs, inputs).T if is_linear else draw(inputs, outputs)
    yield lambda: linear_gelu(bias, x, weight)
    yield lambda: torch.ops.aten.gelu_(torch.addmm(bias, x, weight), approximate="tanh")
