"""DTensors in a probe. A site computes on their local tensors, and is grafted between the two."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor

MeshDim = tuple[Any, int]
_BRIDGES = ("_ToTorchTensorBackward", "_FromTorchTensorBackward")


def is_dtensor(x: Any) -> bool:
    """Told without importing `torch.distributed`, which is slow."""
    return isinstance(x, Tensor) and hasattr(x, "_local_tensor") and hasattr(x, "placements")


def local(x: Any) -> Any:
    return x._local_tensor if is_dtensor(x) else x


def bridges_shards(given: Sequence[Tensor], result: Any) -> bool:
    """Whether a call is `to_local` or `from_local` of a tensor that each rank has a part of.

    Only then is the gradient of the local tensor that of the DTensor, with no sum over the ranks.
    """
    function = getattr(result, "grad_fn", None)
    if type(function).__name__ not in _BRIDGES or len(given) != 1 or result is given[0]:
        return False
    whole = result if is_dtensor(result) else given[0]
    if not is_dtensor(whole) or not all(each.is_shard() for each in _placements(whole)):
        return False
    return tuple(getattr(function, "grad_placements", None) or ()) in ((), _placements(whole))


def replicated_dims(x: Any) -> frozenset[MeshDim]:
    placements = enumerate(_placements(x))
    return frozenset((x.device_mesh, dim) for dim, each in placements if each.is_replicate())


def is_even(x: Any) -> bool:
    """Whether `x` is no partial sum, and follows from its local tensor and placements alone."""
    if not is_dtensor(x):
        return True
    from torch.distributed.tensor._utils import compute_global_tensor_info
    from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

    if not all(each.is_shard() or each.is_replicate() for each in x.placements):
        return False
    shape, strides = compute_global_tensor_info(local(x), x.device_mesh, x.placements)
    return guard_or_false(sym_eq(tuple(shape), tuple(x.shape))) and all(
        guard_or_false((size == 1) | (own == found))
        for size, own, found in zip(shape, x.stride(), strides, strict=True)
    )


def to_local_like(example: Any, replicated: Container[MeshDim]) -> Callable[[Any], Tensor]:
    """For an operand of a result that is replicated on these dimensions.

    Where only the operand is, each rank finds a part of its gradient.
    """
    from torch.distributed.tensor import Partial

    placements = [
        Partial() if each.is_replicate() and (example.device_mesh, dim) not in replicated else each
        for dim, each in enumerate(example.placements)
    ]

    def to_local(x: Any) -> Tensor:
        return x.to_local(grad_placements=placements)

    return to_local


def from_local_like(example: Any) -> Callable[[Tensor], Any]:
    from torch.distributed.tensor import DTensor

    mesh, placements = example.device_mesh, example.placements

    def from_local(x: Tensor) -> Any:
        return DTensor.from_local(x, mesh, placements, run_check=False)

    return from_local


def _placements(x: Any) -> tuple[Any, ...]:
    return tuple(x.placements) if is_dtensor(x) else ()
