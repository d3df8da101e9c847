"""Tracing as AOTAutograd does, and what autograd knows of a tensor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FunctionalTensor", "tree_leaves", "tree_map_only"]

# Where the functions come from whose gradient is that of the ATen ops that they trace to.
PLAIN_MODULES = {
    "_operator", "builtins", "torch", "torch._tensor", "torch.functional", "torch.nn.functional",
    "torch._C._nn", "torch._C._linalg", "torch._ops.aten",
}  # fmt: skip
# Their functions change how the ops around them are differentiated.
TRANSFORMS = ("torch.autograd", "torch._functorch.predispatch", "torch._C._functorch")


def call_traced(function: Callable[..., Any], examples: Sequence[Any]) -> None:
    """Has AOTAutograd call `function` to learn of its effects, and then again to trace it."""
    from torch._functorch.aot_autograd import aot_function
    from torch._inductor.decomposition import select_decomp_table

    # Dynamo's examples belong to another fake mode than the backend's.
    fake_mode: Any = torch._guards.TracingContext.get().fake_mode
    no_compiler: Any = None

    def as_input(example: Any) -> Tensor:
        fake = fake_mode.from_tensor(example)
        if holds_a_float(example):
            fake.item_memo = example.item_memo
        return fake

    traced = aot_function(
        function,
        no_compiler,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,  # as Inductor does
    )
    traced(*tree_map_only(Tensor, as_input, examples))


def holds_a_float(x: Any) -> bool:
    """Dynamo passes a Python float that may change, such as an `eps`, in a tensor."""
    return is_known_float(getattr(x, "item_memo", None))


def is_known_float(x: Any) -> bool:
    return isinstance(x, torch.SymFloat) and x.node.has_hint()


def switches_gradients(graph: Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))


def is_within_a_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_watched(x: Tensor) -> bool:
    return bool(x._backward_hooks or x.retains_grad)


@contextlib.contextmanager
def leaving_transforms_on_error() -> Iterator[None]:
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    except Exception:
        while torch._C._functorch.get_dynamic_layer_stack_depth() > depth:
            torch._C._functorch.pop_dynamic_layer_stack()
        raise
