"""Times the forms of one convolution, in channels-last order."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fx_fusion._fusions import timing
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph.sizes import Size

# The shapes of the input and the filter, and the arguments behind the bias.
Call = tuple[Sequence[Size], Sequence[Size], tuple[Any, ...]]


def times(like: torch.Tensor, calls: Sequence[Call]) -> Sequence[float]:
    shapes = tuple(tuple(tuple(map(example_size, each)) for each in call[:2]) for call in calls)
    return timing.times(_each, like.device, like.dtype, shapes, tuple(call[2] for call in calls))


def _each(
    draw: Callable[..., torch.Tensor], shapes: Any, options: Any
) -> Iterator[Callable[[], Any]]:
    for pair, own in zip(shapes, options, strict=True):
        x, weight = (draw(count, *area, channels).movedim(-1, 1) for count, channels, *area in pair)
        yield functools.partial(torch.convolution, x, weight, None, *own)
