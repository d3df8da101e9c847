"""One forward and backward of a block, or one step of a model with its optimiser."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Step = Callable[..., Any]  # runs a block, compiled or not, once


class Trained(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor]


def block_step(
    block: nn.Module, args: Any, kwargs: Any, cast: Callable[[Any], Any], *, is_full: bool
) -> Step:
    """The streams need gradients, and in full training the conditioning does too.

    The step runs on the `cast` arguments.
    """
    outputs = tree_leaves(block(*cast(args), **cast(kwargs)))
    streams = {each.shape for each in outputs}

    def leaf(x: Tensor) -> Tensor:
        is_condition = x.dtype == torch.bfloat16 and x.dim() <= 3
        return cast(x).detach().requires_grad_(x.shape in streams or (is_full and is_condition))

    def leaves(given: Any) -> Any:  # rotary tables come in tuples
        return tree_map_only(Tensor, leaf, given, is_leaf=lambda x: isinstance(x, tuple))

    args, kwargs = cast((leaves(list(args)), leaves(kwargs)))
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    wanted = [each for each in (*tensors, *block.parameters()) if each.requires_grad]

    @functools.lru_cache(1)
    def seeds(draw: int) -> list[Tensor]:
        torch.manual_seed(draw)  # the reference gets the same
        return [torch.randn_like(each, dtype=torch.bfloat16).to(each.dtype) for each in outputs]

    @torch.enable_grad()
    def step(run: Callable[..., Any], draw: int = 0) -> Trained:
        results = tree_leaves(run(*args, **kwargs))
        gradients = torch.autograd.grad(results, wanted, seeds(draw), allow_unused=True)
        return Trained([x.detach() for x in results], [x for x in gradients if x is not None])

    return step


def model_step(model: Any, inputs: dict[str, Any]) -> Callable[[], list[Tensor]]:
    """With checkpointing. The learning rate is 0, so that all variants meet the same weights."""
    model.enable_gradient_checkpointing()
    optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0)

    @torch.enable_grad()
    def step() -> list[Tensor]:
        results = model(**inputs, return_dict=False)
        torch.stack([each.float().square().mean() for each in results]).sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        return [each.detach() for each in results]

    return step
