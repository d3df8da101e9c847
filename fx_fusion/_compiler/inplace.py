"""The second pass: swaps a functional op for its in-place twin, where the graph owns the input."""

from collections import ChainMap
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._compiler.ownership import Ownership
from fx_fusion._config import Settings
from fx_fusion._fusions import FUSIONS
from fx_fusion._fusions.builder import refresh_views
from fx_fusion._inductor import graphs, lowering
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import schema_of

_REGISTERED: dict[graphs.OpOverload, graphs.OpOverload] = {}


def inplace_map() -> Mapping[graphs.OpOverload, graphs.OpOverload]:
    """Each functional op with its in-place twin, read-only."""
    return MappingProxyType(ChainMap(_REGISTERED, *(dict(each.twins) for each in FUSIONS)))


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


def go_in_place(graph: Graph, settings: Settings) -> None:
    twins = dict(inplace_map())
    calls = [node for node in graph.nodes if node.target in twins]
    if not calls:
        return
    ownership = Ownership(graph, twins)
    for call in calls:
        twin = twins[call.target]
        written = _overwritten(call, twin)
        if written and _is_wanted(written[0], settings) and ownership.may_overwrite(call, written):
            is_list = not nodes.is_tensor(call)
            call.target = target = lowering.in_place_target(twin, _written(twin), is_list)
            call.meta["val"] = graphs.run_fake(target.infer, *call.args, **call.kwargs)
            refresh_views(call)


def _overwritten(call: Node, twin: graphs.OpOverload) -> list[Node]:
    """What `twin` would write in place of `call`. Nothing, if it could not give all the results."""
    if max(_written(twin)) >= len(call.args):
        return []
    written = graphs.tree_leaves([call.args[at] for at in _written(twin)])
    rest = len(graphs.tree_leaves(nodes.value(call))) - len(written)
    gives_all = rest >= 0 if schema_of(twin).returns else rest == 0
    return written if gives_all and all(map(nodes.is_tensor, written)) else []


def _is_wanted(node: Node, settings: Settings) -> bool:
    return settings.devices is None or nodes.value(node).device.type in settings.devices


def _signature(op: graphs.OpOverload) -> list[tuple[Any, ...]]:
    """Keywords are passed on by name, and Inductor leaves out an argument at its default."""
    return [
        (str(each.type), each.kwarg_only and each.name, each.default_value)
        for each in schema_of(op).arguments
    ]


def _overload(name: str, op: Any) -> graphs.OpOverload:
    op = graphs.overload_of(op)
    if isinstance(op, graphs.OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    if not isinstance(op, graphs.OpOverload):
        raise TypeError(f"{name}: expected an op such as torch.ops.my.op.default, got {op!r}")
    return op


def _written(twin: graphs.OpOverload) -> tuple[int, ...]:
    arguments = enumerate(schema_of(twin).arguments)
    return tuple(at for at, each in arguments if each.alias_info and each.alias_info.is_write)
