"""Tells a QK norm from other norms, by where its result goes."""

from torch.fx import Node

from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, is_attention, op
from fx_fusion.patterns.norm.statistics import Statistic

WIDEST_HEAD = 512
_SOFTMAX_PARTS = ("amax", "softmax")


def only_feeds_attention(node: Node) -> bool:
    return all(map(is_attention, nodes.consumers(node, nodes.is_view)))


def is_qk_norm(node: Node, statistic: Statistic) -> bool:
    ends = nodes.consumers(node, _only_carries)
    if any(is_attention(end) or _is_scores(end) for end in ends):
        return True
    if any(map(_starts_linear_attention, ends)) and _in_heads(node):
        return True
    # After a graph break the attention is out of sight, and only the shape can tell.
    return statistic.kind == "rms" and all(end.op == "output" for end in ends) and _in_heads(node)


def opaque_op_behind(norm: Node) -> str | None:
    """The name of a custom op that lies between a norm of heads and attention."""
    for call in nodes.consumers(norm, _only_carries):
        is_opaque = nodes.namespace(call) not in ("", "aten", "prims", "fx_fusion")
        if is_opaque and any(map(is_attention, nodes.consumers(call, _only_carries))):
            wrapped = (
                call.args[0] if call.args and not isinstance(call.args[0], Node | list) else None
            )
            return str(wrapped or call.target).removesuffix(".default") if _in_heads(norm) else None
    return None


def _only_carries(node: Node) -> bool:
    indexes = op(node) in (aten.index, aten.index_put, aten.index_copy, aten.copy_)
    return op(node) in nodes.MOVES or nodes.scales(node) or nodes.is_collective(node) or indexes


def _is_scores(node: Node) -> bool:
    if op(node) not in (aten.bmm, aten.baddbmm):
        return False
    ends = nodes.consumers(node, lambda user: nodes.is_view(user) or nodes.is_elementwise(user))
    return any(part in str(end.target) for end in ends for part in _SOFTMAX_PARTS)


def _starts_linear_attention(node: Node) -> bool:
    """In place of a softmax there is a feature map, such as ReLU, in front of a product or sum."""

    def maps(each: Node) -> bool:
        return nodes.is_elementwise(each) and len(each.all_input_nodes) == 1

    ends = (
        nodes.consumers(node, lambda user: maps(user) or _only_carries(user)) if maps(node) else ()
    )
    return any(op(end) in (aten.bmm, aten.sum) for end in ends)


def _in_heads(node: Node) -> bool:
    def reshapes(each: Node) -> list[Node]:
        return [user for user in each.users if op(user) in nodes.RESHAPES | nodes.COPIES]

    shapes = map(nodes.shape, (node, *nodes.nearby(node, reshapes, nodes.HORIZON)))
    return any(len(s) == 4 and isinstance(s[-1], int) and s[-1] <= WIDEST_HEAD for s in shapes)
