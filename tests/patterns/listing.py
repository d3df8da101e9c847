"""An FX graph as a few lines of formulas.

`x<3,10,64>+128` is a view of `x` with that shape and storage offset, `f32(x)` a cast, and `v0.1`
the second result of `v0`. A value that is read once is written where it is read.
"""

import operator
import textwrap

import torch
from torch.fx import Node

from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims

INFIX = {aten.add: "+", aten.sub: "-", aten.mul: "*", aten.div: "/", aten.pow: "**"}
DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
WIDTH = 96


def listing(graph, input_names):
    texts = dict(zip(graph.find_nodes(op="placeholder"), input_names, strict=True))
    lines, count = [], 0
    for node in graph.nodes:
        if node.op == "output":
            lines += _wrapped(f"return {_spell(node.args[0], texts)[1:-1]}")
        elif node.op != "placeholder":
            texts[node] = _expression(node, texts)
            if _deserves_a_name(node, texts[node]):
                name, count = f"v{count}", count + 1
                lines += _wrapped(f"{name} = {_bare(node, texts[node])}")
                texts[node] = name
    return "\n".join(lines)


def _expression(node, texts):
    if nodes.is_view(node):
        return _view(node, texts) if nodes.is_tensor(node) else ""
    args = [_spell(each, texts) for each in node.args]
    if op(node) is operator.getitem:
        return ".".join(args)
    if op(node) in INFIX:
        return f"({args[0]} {INFIX[op(node)]} {args[1]})"
    if op(node) is prims.convert_element_type:
        return f"{DTYPES[node.args[1]]}({_bare(node.args[0], args[0])})"
    name = str(op(node)).removeprefix("aten.")
    if name.startswith("fx_fusion.") and isinstance(node.args[-1], str):
        header, form = node.args[-1].split(" -> ")
        tensors = zip(header.split(", "), [*node.args[0], *node.args[1]], strict=True)
        return f"{name}({', '.join(f'{key}={texts[each]}' for key, each in tensors)},\n{form})"
    args = [_bare(each, text) for each, text in zip(node.args, args, strict=True)]
    return f"{'attention' if 'attention' in name else name}({', '.join(args)})"


def _view(node, texts):
    base = node
    while nodes.is_view(base):
        base = base.args[0]
    mine, theirs = nodes.value(node), nodes.value(base)
    offset = mine.storage_offset() - theirs.storage_offset()
    if (mine.shape, mine.stride(), offset) == (theirs.shape, theirs.stride(), 0):
        return texts[base]
    return f"{texts[base]}<{','.join(map(str, mine.shape))}>" + (f"+{offset}" if offset else "")


def _spell(value, texts):
    if isinstance(value, list | tuple):
        return f"[{', '.join(_bare(each, _spell(each, texts)) for each in value)}]"
    return texts[value] if isinstance(value, Node) else str(value)


def _bare(node, text):
    return text[1:-1] if isinstance(node, Node) and op(node) in INFIX and text[0] == "(" else text


def _is_free(node):
    return nodes.is_view(node) or op(node) in (operator.getitem, prims.convert_element_type)


def _reads(node):
    return sum(_reads(user) if _is_free(user) else 1 for user in node.users)


def _deserves_a_name(node, text):
    if _is_free(node):
        return False
    is_small = nodes.is_elementwise(node) or op(node) is aten.mean
    return not is_small or _reads(node) > 1 or len(text) > WIDTH // 2


def _wrapped(text):
    first, *form = text.split("\n")
    lines = textwrap.wrap(first, WIDTH, subsequent_indent="    ")
    return lines + textwrap.wrap(
        "".join(form), WIDTH, initial_indent="    ", subsequent_indent="    "
    )
