"""A call's results, and their distance from eager mode's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx_fusion._torch import inductor


def tensors_in(result: Any) -> list[Tensor]:
    found = []
    for leaf in inductor.tree_leaves(result):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += tensors_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
    return found


def copies(result: Any) -> list[Tensor]:
    """A result may be a view of the state that is about to be put back."""
    return [each.to("cpu", copy=True) for each in tensors_in(result)]


def largest_distance(got: Sequence[Tensor], want: Sequence[Tensor]) -> float | None:
    """The largest relative L2 error of any result."""
    errors = [_relative(*_lengths(*pair)) for pair in zip(got, want, strict=True)]
    return torch.stack(errors).max().item() if errors else None


def joint_distance(got: Sequence[Tensor], want: Sequence[Tensor]) -> float | None:
    """That of all as one vector. A gradient that should be 0 is noise, and has none of its own."""
    lengths = [_lengths(*pair) for pair in zip(got, want, strict=True)]
    return _relative(*torch.stack(lengths).norm(dim=0)).item() if lengths else None


def _lengths(got: Tensor, want: Tensor) -> Tensor:
    """Of the error and of `want`. Equal infinities, as in a mask, are no error."""
    a, b = (
        x.to(torch.complex128) if x.is_complex() else x.to_dense().double() for x in (got, want)
    )
    return torch.stack(
        [torch.where(a == b, 0, a - b).norm(), torch.where(b.isfinite(), b, 0).norm()]
    )


def _relative(error: Tensor, length: Tensor) -> Tensor:
    return error / length if error != 0 else error
