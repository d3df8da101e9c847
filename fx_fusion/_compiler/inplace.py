"""Calls an op's in-place twin, where the graph owns the input.

The graph stays functional. Each call is decided as Inductor lowers it, and so on the final graph.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._compiler import safety_net
from fx_fusion._compiler.ownership import Ownership
from fx_fusion._config import Settings
from fx_fusion._fusions.builder import refresh_views
from fx_fusion._library.family import TWINS
from fx_fusion._torch import inductor, lowering
from fx_fusion._torch.graphs import schema_of
from fx_fusion.patterns.graph import nodes

_REGISTERED: dict[inductor.OpOverload, inductor.OpOverload] = {}
_MAY_GO_IN_PLACE = "fx_fusion_may_go_in_place"  # in a node's `meta`


def inplace_map() -> Mapping[Any, inductor.OpOverload]:
    """Each functional op with its in-place twin, read-only."""
    return MappingProxyType(ChainMap(_REGISTERED, TWINS))


def register_inplace(functional: Any, inplace: Any) -> None:
    """Lets the backend call `inplace` for `functional` wherever that is provably safe.

    Both are ops of `torch.ops`, or made by `torch.library.custom_op`, with the same arguments. The
    tensors that `inplace` mutates must come to hold the first results of `functional`, in order.
    It returns the remaining results, if there are any.
    """
    op, twin = _overload("functional", functional), _overload("inplace", inplace)
    schema, twin_schema = schema_of(op), schema_of(twin)
    returns_new = schema.returns and not any(each.alias_info for each in schema.returns)
    if schema.is_mutable or not returns_new:
        raise ValueError(f"functional: expected an op that only returns new tensors, got {schema}")
    written = [twin_schema.arguments[at] for at in _written(twin)]
    if not written or any(each.alias_info for each in twin_schema.returns):
        expected = "an op that mutates an argument and does not return it"
        raise ValueError(f"inplace: expected {expected}, got {twin_schema}")
    if _signature(op) != _signature(twin) or any(each.kwarg_only for each in written):
        raise ValueError(f"inplace: expected the arguments of {schema}, got {twin_schema}")
    _REGISTERED[op] = twin


def allow_in_place(graph: Graph, settings: Settings) -> None:
    twins, prove = dict(inplace_map()), functools.partial(_proved, settings.strict)
    for call in (node for node in graph.nodes if node.target in twins):
        written = _overwritten(call, twins[call.target])
        if written and _is_wanted(written[0], settings):
            call.meta[_MAY_GO_IN_PLACE] = True
            lowering.lower_with(call, functools.partial(_lower, prove))


def calls_in_place(graph: Graph) -> set[Node]:
    """Those of a final graph that are to be lowered to their twins."""
    if not (calls := [node for node in graph.nodes if _MAY_GO_IN_PLACE in node.meta]):
        return set()
    ownership = Ownership(graph, dict(inplace_map()))
    return {call for call in calls if _goes_in_place(call, ownership)}


def _proved(strict: bool, graph: Graph) -> set[Node]:
    with safety_net.under_a_proof(strict=strict):
        return calls_in_place(graph)
    return set()


def _lower(prove: Any, call: Node, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if call not in lowering.of_final_graph(prove, call.graph):
        return lowering.lower_call(call, stock, *args, **kwargs)
    twin = inplace_map()[call.target]
    results = lowering.lower_twin(call, twin, _written(twin), args, kwargs)
    return results[0] if nodes.is_tensor(call) else results


def _goes_in_place(call: Node, ownership: Ownership) -> bool:
    """If so, the call's results and their views take on the strides of what is written."""
    written = _overwritten(call, inplace_map()[call.target])
    if not (written and ownership.may_overwrite(call, written)):
        return False
    results = inductor.tree_leaves(nodes.value(call))
    results[: len(written)] = map(nodes.value, written)
    call.meta["val"] = results[0] if nodes.is_tensor(call) else results
    refresh_views(call)
    return True


def _overwritten(call: Node, twin: inductor.OpOverload) -> list[Node]:
    """What `twin` would write in place of `call`. Nothing, if it could not give all the results."""
    if max(_written(twin)) >= len(call.args):
        return []
    written = inductor.tree_leaves([call.args[at] for at in _written(twin)])
    rest = len(inductor.tree_leaves(nodes.value(call))) - len(written)
    gives_all = rest >= 0 if schema_of(twin).returns else rest == 0
    return written if gives_all and all(map(nodes.is_tensor, written)) else []


def _is_wanted(node: Node, settings: Settings) -> bool:
    return settings.devices is None or nodes.value(node).device.type in settings.devices


def _signature(op: inductor.OpOverload) -> list[tuple[Any, ...]]:
    """Keywords are passed on by name, and Inductor leaves out an argument at its default."""
    return [
        (str(each.type), each.kwarg_only and each.name, each.default_value)
        for each in schema_of(op).arguments
    ]


def _overload(name: str, op: Any) -> inductor.OpOverload:
    op = inductor.overload_of(op)
    if isinstance(op, inductor.OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    if not isinstance(op, inductor.OpOverload):
        raise TypeError(f"{name}: expected an op such as torch.ops.my.op.default, got {op!r}")
    return op


def _written(twin: inductor.OpOverload) -> tuple[int, ...]:
    arguments = enumerate(schema_of(twin).arguments)
    return tuple(at for at, each in arguments if each.alias_info and each.alias_info.is_write)
