"""The elements that a generated Triton kernel loads and stores, from its own index arithmetic."""

import ast
import contextlib
import types

import torch

_TL = types.SimpleNamespace(
    program_id=lambda axis: 0,
    num_programs=lambda axis: 1,
    arange=torch.arange,
    full=lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
    broadcast_to=lambda x, shape: x,
    int1=torch.bool,
    int32=torch.int32,
    int64=torch.int64,
)
# What depends on a loaded value, or on more of Triton than the above.
_UNKNOWN = NameError, AttributeError, TypeError


def accesses(kernel: ast.FunctionDef, arguments):
    """Yields `"load"` or `"store"`, a tensor, and offsets from its start, or None if unknown.

    The kernel runs as one program, with blocks as large as its ranges.
    """
    given = dict(zip((each.arg for each in kernel.args.args), arguments, strict=False))
    scope = {"tl": _TL} | {name: x for name, x in given.items() if isinstance(x, int)}
    for statement in _in_order(kernel):
        for name in [each for each in scope if each.endswith("numel")]:
            prefix = name.removesuffix("numel")
            scope[f"{prefix.upper()}BLOCK"] = scope[name]
            scope.setdefault(f"{prefix}offset", 0)
        for call in (each for each in ast.walk(statement) if isinstance(each, ast.Call)):
            if (kind := ast.unparse(call.func).removeprefix("tl.")) in ("load", "store"):
                names = {each.id for each in ast.walk(call.args[0]) if isinstance(each, ast.Name)}
                for pointer in names & given.keys() - scope.keys():
                    yield kind, given[pointer], _offsets(call, kind, scope | {pointer: 0})
                if names.isdisjoint(given.keys() - scope.keys()):  # it picks among its pointers
                    stem = "in_" if kind == "load" else "out_"
                    yield from ((kind, x, None) for name, x in given.items() if stem in name)
        if isinstance(statement, ast.Assign):
            scope.pop(ast.unparse(statement.targets[0]), None)
            with contextlib.suppress(*_UNKNOWN):
                exec(ast.unparse(statement), scope)


def _in_order(node):
    for each in ast.iter_child_nodes(node):
        if isinstance(each, ast.Assign | ast.Expr):
            yield each
        elif isinstance(each, ast.stmt):
            yield from _in_order(each)


def _offsets(call, kind, scope):
    address, *rest = call.args
    try:
        offsets = torch.as_tensor(eval(ast.unparse(address), scope))
        masks = [eval(ast.unparse(each), scope) for each in rest[kind == "store" :][:1]]
    except _UNKNOWN:
        return None
    if masks and masks[0] is not None:
        offsets, mask = torch.broadcast_tensors(offsets, masks[0])
        return offsets[mask]
    return offsets.flatten()
