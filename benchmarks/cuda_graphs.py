"""A CUDA graph for each block of a model, whose own forward may do things that no graph can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class BlockGraphs:
    """The graphs share their memory, so the blocks must always run in the same order."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._sources: dict[int, Tensor] = {}

    def wrap(self, block: Callable[..., Any]) -> Callable[..., Any]:
        """The first call's tensors stay the inputs, so one block's result is read where it lies."""
        graph, inputs, results = torch.cuda.CUDAGraph(), list[Tensor](), list[Any]()

        def call(*args: Any, **kwargs: Any) -> Any:
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            if not results:
                inputs.extend(given)
                results.append(self._capture(graph, lambda: block(*args, **kwargs)))
            for target, source in zip(inputs, given, strict=True):
                self._fill(target, source)
            graph.replay()
            return results[0]

        return call

    def _capture(self, graph: torch.cuda.CUDAGraph, run: Callable[[], Any]) -> Any:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # libraries set up for each stream, which must not be captured
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            return run()

    def _fill(self, target: Tensor, source: Tensor) -> None:
        """What all blocks read, such as a rotary table, is copied once a step."""
        if source.data_ptr() != target.data_ptr() and self._sources.get(id(target)) is not source:
            self._sources[id(target)] = source
            target.copy_(source)
