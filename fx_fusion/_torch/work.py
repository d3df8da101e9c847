"""How much of a run's work lies in compiled graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The place of the left operand. Under inference mode, composite ops arrive whole.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "_int_mm", "_weight_int8pack_mm"), 0),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "_addmm_activation"), 1),
}
_CONVOLUTIONS = "convolution", "conv1d", "conv2d", "conv3d"


class Work(TorchDispatchMode):
    """Counts the multiply-adds of matmuls and convolutions in the forward pass."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.inside = self.outside = self.graphs = 0
        self.has_seen_our_ops = False
        self._depth = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing."""
        return True

    def graph(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """What a backend has made, with its work counted as inside."""

        def run(*values: Any) -> Any:
            self.graphs, self._depth = self.graphs + 1, self._depth + 1
            try:
                return compiled(*values)
            finally:
                self._depth -= 1

        return run

    def share_of(self, whole: int) -> float:
        """Of `whole` multiply-adds, those that did not run outside a graph."""
        return max(0.0, 1 - self.outside / whole) if whole else float(self.graphs > 0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.has_seen_our_ops |= op.namespace == "fx_fusion"
        if op.namespace == "aten" and torch._C._current_graph_task_id() == -1:
            count = _multiply_adds(op._opname, args, result)
            self.inside += count if self._depth else 0
            self.outside += 0 if self._depth else count
        return result


def _multiply_adds(name: str, args: Any, result: Tensor) -> int:
    if name in _MATMULS:
        return result.numel() * int(args[_MATMULS[name]].shape[-1])
    if name.startswith("conv_transpose") or (name == "convolution" and args[6]):
        return int(args[0].numel() * args[1].shape[1:].numel())
    return int(result.numel() * args[1].shape[1:].numel()) if name in _CONVOLUTIONS else 0
