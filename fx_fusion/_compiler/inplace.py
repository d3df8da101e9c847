"""The second pass: swaps a functional op for its in-place twin, where the graph owns the input."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch.fx import Graph, Node

from fx_fusion import _library
from fx_fusion._compiler import inductor, ownership, policy
from fx_fusion._compiler.builder import refresh_views
from fx_fusion._compiler.inductor import OpOverload, OpOverloadPacket
from fx_fusion._config import Settings
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import schema_of

_TWINS: dict[OpOverload, OpOverload] = {}


def inplace_map() -> Mapping[OpOverload, OpOverload]:
    """Each functional op with its in-place twin, read-only."""
    return MappingProxyType(_TWINS)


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
    if not _written(twin) or any(each.alias_info for each in twin_schema.returns):
        raise ValueError(
            f"inplace: expected an op that mutates an argument and does not return it, got {twin_schema}"
        )
    signatures = [[(str(a.type), a.kwarg_only) for a in s.arguments] for s in (schema, twin_schema)]
    if signatures[0] != signatures[1] or any(
        twin_schema.arguments[at].kwarg_only for at in _written(twin)
    ):
        raise ValueError(f"inplace: expected the arguments of {schema}, got {twin_schema}")
    _TWINS[op] = twin


def go_in_place(graph: Graph, settings: Settings, *, any_device: bool = False) -> list[Node]:
    """Returns the nodes that were swapped."""
    calls = [node for node in graph.nodes if node.op == "call_function" and node.target in _TWINS]
    if not (calls and settings.inplace):
        return []
    fixed, swapped = policy.stride_sensitive(graph), []
    for call in calls:
        twin = _TWINS[call.target]  # type: ignore[index]
        positions = _written(twin)
        if max(positions) >= len(call.args):
            continue
        written = inductor.tree_leaves([call.args[at] for at in positions])
        results = inductor.tree_leaves(nodes.value(call))
        returns_rest = bool(schema_of(twin).returns)
        if not all(map(nodes.is_tensor, written)) or len(written) > len(results):
            continue
        if len(written) < len(results) and not returns_rest:
            continue
        if not any_device and nodes.value(written[0]).device.type not in settings.devices:
            continue
        if ownership.may_overwrite(call, written, fixed, _TWINS):
            is_list = isinstance(nodes.value(call), list | tuple)
            target: Any = inductor.in_place_target(twin, positions, is_list)
            call.target = target
            call.meta["val"] = inductor.run_fake(target.infer, *call.args, **call.kwargs)
            refresh_views(call)
            swapped.append(call)
    return swapped


def _overload(name: str, op: Any) -> OpOverload:
    op = inductor.overload_of(op)
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    if not isinstance(op, OpOverload):
        raise TypeError(f"{name}: expected an op such as torch.ops.my.op.default, got {op!r}")
    return op


def _written(twin: OpOverload) -> tuple[int, ...]:
    arguments = enumerate(schema_of(twin).arguments)
    return tuple(at for at, each in arguments if each.alias_info and each.alias_info.is_write)


register_inplace(_library.norm_rope.functional, _library.norm_rope.in_place)
register_inplace(_library.adaln.functional, _library.adaln.in_place)
