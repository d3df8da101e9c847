"""Small questions about FX nodes."""

import functools
import operator
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._torch.graphs import schema
from fx_fusion.patterns.graph.sizes import (
    Size,
    as_size,
    as_stride,
    product,
    remembered,
    strides_that_matter,
    times,
)

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = {aten.reshape, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias}
SLICES = {aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind}
JOINS = {aten.cat, aten.slice_scatter, aten.select_scatter}
COMPLEX_VIEWS = {aten.view_as_real, aten.view_as_complex}
COPIES = {aten.clone, aten.copy, prims.convert_element_type}
SAME_VALUES = {*RESHAPES, *COPIES, aten.permute}  # each element is there once, before and after
MOVES = {
    *RESHAPES, *SLICES, *JOINS, *COMPLEX_VIEWS, *COPIES,
    aten.view.dtype, aten.permute, aten.expand, aten.repeat, prims.rev, aten.neg, operator.getitem,
}  # fmt: skip
_LONGEST_SERIES = 16
_SERIAL = {*JOINS, *SLICES, operator.getitem}
HORIZON = 48  # the steps that a question about one node may take, which keeps the passes linear
_SIZE_QUERIES = {aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata}


def op(node: object) -> Any:
    """What the node calls, whichever overload that is. An argument may also be a number."""
    return op_of(node.target) if isinstance(node, Node) and node.op == "call_function" else None


def op_of(target: Any) -> Any:
    """A view as another dtype counts as an op of its own, as it is no reshape."""
    return target if target is aten.view.dtype else getattr(target, "overloadpacket", target)


def namespace(node: Node) -> str:
    return getattr(node.target, "namespace", "")


def our_calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if namespace(node) == "fx_fusion"]


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    """Sparse and nested tensors do not count: they have no strides to follow."""
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


@remembered
def shape(node: Node) -> tuple[Size, ...]:
    """A complex tensor counts as a real one with a last dimension of 2."""
    tensor = value(node)
    return (*map(as_size, tensor.shape), *((2,) if tensor.is_complex() else ()))


def numel(node: Node) -> Size:
    return product(shape(node))


def strides(node: Node) -> list[Size]:
    return strides_that_matter(value(node))


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype.to_real()


def fills_its_storage(node: Node) -> bool:
    stored = as_stride(value(node).untyped_storage().nbytes())
    return stored == times(numel(node), dtype(node).itemsize)


def is_float(node: object) -> bool:
    """Real or complex. Two packed 4-bit floats are no one number."""
    if not (isinstance(node, Node) and is_tensor(node)):
        return False
    return (kind := dtype(node)).is_floating_point and kind != torch.float4_e2m1fn_x2


def is_real(node: object) -> bool:
    return isinstance(node, Node) and is_float(node) and not value(node).is_complex()


@functools.cache
def covers(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` holds every value of `narrow`."""
    if not (wide.is_floating_point and narrow.is_floating_point):
        return wide == narrow
    first, second = torch.finfo(wide), torch.finfo(narrow)
    return first.eps <= second.eps and first.max >= second.max


def is_view(node: Node) -> bool:
    """Whether the node may share memory with its first argument."""
    if op(node) is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    returns = schema(node).returns if schema(node) else ()
    return op(node) is aten._unsafe_view or any(each.alias_info is not None for each in returns)


def viewed(node: Node) -> list[Node]:
    """What it is a view of, if anything."""
    return node.all_input_nodes[:1] if is_view(node) else []


def writes(node: Node) -> bool:
    return schema(node) is not None and schema(node).is_mutable


def first_write(graph: Graph) -> Node:
    """The output, if nothing is written."""
    return next(filter(writes, graph.nodes), graph.output_node())


def is_collective(node: Node) -> bool:
    return "c10d" in namespace(node) or namespace(node) in ("_dtensor", "symm_mem")


def is_attention(node: Node) -> bool:
    """A fused attention op, under any name that torch or a kernel library gives one.

    A name may guide a choice, but proves nothing.
    """
    name = str(getattr(node.target, "__name__", "")) if node.op == "call_function" else ""
    return "attention" in name or "attn" in name


def is_elementwise(node: Node) -> bool:
    """Whether Inductor could compute the node inside a neighbour's kernel."""
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tagged or op(node) in COPIES or op(node) in JOINS


def scales(node: Node) -> bool:
    """Whether the node multiplies or divides by a plain number."""
    return op(node) in (aten.mul, aten.div) and not is_tensor(node.args[1])


def reads_values(node: Node) -> bool:
    """Whether the node needs the values of its inputs, and not only their shapes."""
    return op(node) not in _SIZE_QUERIES


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if reads_values(user)]


def sole_reader(node: Node) -> Node | None:
    users = readers(node)
    return users[0] if len(users) == 1 else None


def consumers(node: Node, through: Callable[[Node], bool]) -> list[Node]:
    """The first readers, on each path from `node`, that `through` does not let pass.

    At the horizon, no reader is let pass.
    """
    found: list[Node] = []
    seen, level, steps = {node}, [node], 0
    while level:
        users = dict.fromkeys(user for each in level for user in readers(each) if user not in seen)
        seen.update(users)
        level, steps = [], steps + 1
        for user in users:
            (level if steps < HORIZON and through(user) else found).append(user)
    return sorted(found)


def is_in_a_series(node: Node) -> bool:
    """Whether it is one of a long chain of concatenations, writes or splits.

    Looking through each to all the others would take time with the square of their number.
    """
    return op(node) in _SERIAL and _series_length(node) > _LONGEST_SERIES


@remembered
def _series_length(node: Node) -> int:
    kind, length = JOINS if op(node) in JOINS else SLICES, 1
    for neighbours in (operator.attrgetter("all_input_nodes"), operator.attrgetter("users")):
        level, seen = {node}, {node}
        for _ in range(HORIZON):
            level = {x for last in level for x in neighbours(last) if op(x) in MOVES} - seen
            seen |= level
            length += any(op(each) in kind for each in level)
            if not level or length > _LONGEST_SERIES:
                break
    return length


def nearby(node: Node, neighbours: Callable[[Node], Iterable[Node]], steps: int) -> set[Node]:
    """What at most `steps` steps lead to. The bound keeps the pass linear in the graph's size."""
    found: set[Node] = set()
    level = {node}
    for _ in range(steps):
        level = {each for last in level for each in neighbours(last)} - found
        found |= level
    return found


def feeds(sources: Iterable[Node], node: Node, through: Container[Any], steps: int = 10) -> bool:
    """Whether a short path of `through` ops leads from one of `sources` to `node`."""
    found = nearby(node, lambda each: each.all_input_nodes if op(each) in through else (), steps)
    return not found.isdisjoint(sources)


def origins(node: Node, through: Container[Any]) -> Iterator[Node]:
    """`node`, its first argument, and so on for as long as the ops are among `through`."""
    yield node
    for _ in range(HORIZON):
        if op(node) not in through or not isinstance(node.args[0], Node):
            return
        yield (node := node.args[0])


def ancestors(roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The roots and all that they need, where `inputs` says what one node needs."""
    seen = set(pending := list(roots))
    while pending:
        yield (node := pending.pop())
        fresh = [each for each in inputs(node) if each not in seen]
        seen.update(fresh)
        pending += fresh


def needed(
    graph: Graph, instead: Mapping[Node, Iterable[Node]], spare: Container[Node] = ()
) -> set[Node]:
    """The nodes whose values matter, if those in `instead` had these inputs.

    The effects of those in `spare` do not count.
    """
    found: set[Node] = set()

    def inputs(node: Node) -> Iterable[Node]:
        given = instead.get(node, node.all_input_nodes if reads_values(node) else ())
        return [each for each in given if each not in found]

    for node in reversed(graph.nodes):  # from the end, as `stays` is slow and then seldom asked
        if node not in found and node.op != "placeholder" and node not in spare and stays(node):
            found.update(ancestors([node], inputs))
    return found


def stays(node: Node) -> bool:
    """Whether the node has an effect, or defines a size."""
    return node.is_impure() or bool(node.meta.get("unbacked_bindings"))


def depends(nodes: Iterable[Node], sources: Collection[Node]) -> bool:
    """Whether any of `nodes` is, or is computed from, one of `sources`."""
    first = min(sources)
    found = ancestors(nodes, lambda node: node.all_input_nodes if node > first else ())
    return any(each in sources for each in found)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erases those that nothing reads, and all that only they needed."""
    pending, erased = list(nodes), set[Node]()
    while pending:
        node = pending.pop()
        if not (node in erased or node.users or stays(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)
