"""What our ops read, as the backward is to save it. This is for the joint graph."""

from collections.abc import Iterable, Iterator

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fx_fusion._forms.form import Role, tensors_of
from fx_fusion._forms.gradient import Backward
from fx_fusion._fusions.builder import Builder, refresh_views
from fx_fusion._torch import lowering
from fx_fusion._torch.graphs import example_size, storage_id
from fx_fusion.patterns.ends.calls import calls_in
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.readers import takes_any_strides, trusted_layouts

_SMALL = 2**16  # values, whose copy takes no longer than its launch


def save_views_safely(graph: Graph) -> None:
    if backward := [x.form for x in calls_in(graph).values() if isinstance(x.form, Backward)]:
        trusted = trusted_layouts(graph)
        for x in sorted({*_small_inputs(backward), *_written_inputs(graph)}):
            _save_a_copy(x, is_trusted=x in trusted)
    operands = {x for call in nodes.our_calls(graph) for x in call.all_input_nodes}
    for view in sorted(x for x in _with_bases(operands) if nodes.is_view(x) and nodes.is_tensor(x)):
        _restore_its_storage(view)
        # Autograd checks the version of a saved input, but not that of a saved view of one.
        is_of_an_input = min(_with_bases({view})).op == "placeholder"
        if is_of_an_input or not nodes.fills_its_storage(view) or 0 in nodes.strides(view):
            _take_it_again(view)


def _with_bases(views: set[Node]) -> set[Node]:
    return set(nodes.ancestors(views, nodes.viewed))


def _small_inputs(forms: Iterable[Backward]) -> Iterator[Node]:
    """Eager mode saves `1 + scale`, so its caller may write to `scale` before the backward.

    An input of one dimension is a weight, which Inductor would save as it is, too.
    """
    for form in forms:
        room = max(_SMALL, example_size(nodes.numel(next(tensors_of(form, Role.INPUT)).node)) // 2)
        for x in _with_bases({term.node for term in tensors_of(form, Role.TERM)}):
            is_input = x.op == "placeholder" and len(nodes.shape(x)) > 1
            if is_input and example_size(nodes.numel(x)) <= room:
                yield x


def _written_inputs(graph: Graph) -> Iterator[Node]:
    """torch would save such an input, and then compute from what the forward has written to it."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        x = write.all_input_nodes[0]
        if x.op == "placeholder" and write is max(x.users) and len(x.users) > 1:
            yield x


def _save_a_copy(x: Node, *, is_trusted: bool) -> None:
    """Inductor drops the copy again unless the backward reads it, or `x` is written."""
    users = {user for user in x.users if not (nodes.writes(user) and user is max(x.users))}
    readers = list(nodes.ancestors(users, lambda user: user.users if nodes.is_view(user) else ()))
    if any(each.op == "output" or nodes.writes(each) for each in readers):
        return
    if users and (nodes.fills_its_storage(x) or all(map(takes_any_strides, readers))):
        build = Builder(x.graph)
        build.anchor = build.origin = min(users)
        copy = build.call(aten.clone.default, x)
        copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
        if is_trusted:  # a reader such as `cond` counts on the strides of `x`
            lowering.keep_layout(copy)
        x.replace_all_uses_with(copy, users.__contains__)
        refresh_views(copy)


def _restore_its_storage(view: Node) -> None:
    """As torch 2.16 drops an `x + 0` or an `x * 1`, it gives `x` the storage of that result.

    A saved view of a weight then passes for a tensor that the backward may overwrite.
    """
    source = view.all_input_nodes[0]
    base = source if nodes.is_tensor(source) else source.all_input_nodes[0]  # behind a split
    if storage_id(nodes.value(view)) != storage_id(nodes.value(base)):
        refresh_views(base)


def _take_it_again(view: Node) -> None:
    """A hook such as `save_on_cpu` closes its gaps, and the backward then refuses its strides.

    So its base is saved, which the view would have kept alive anyway.
    """
    source = view.all_input_nodes[0]
    for node in [view] if nodes.is_tensor(source) else [view, source]:  # a split cannot be saved
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)
