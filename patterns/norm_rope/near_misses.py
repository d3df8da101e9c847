"""Says why arithmetic that mixes the channels of a head is no rotation that we can fuse."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch.fx import Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import at_most, product
from fx_fusion.patterns.norm_rope.rotations import NearMiss, Unsupported
from fx_fusion.patterns.sites.site import Declined, Subject

_NO_PAIRS = (
    "its channels are mixed, but not in pairs of neighbours or of channels that are half of the "
    "rotated width apart"
)


def near_miss(norm: Node, width: int, misses: dict[Node, NearMiss]) -> str | None:
    """The reason, if products of different channels of `norm` are added up."""
    if not any(_parts_channels(node, width) for node in _moved(norm)):
        return None
    products = [n for n in nodes.consumers(norm, _moves) if op(n) in (aten.mul, aten.addcmul)]
    sums = Counter(
        user
        for each in products
        for user in nodes.consumers(each, lambda node: _moves(node) or nodes.scales(node))
        if op(user) in (aten.add, aten.sub)
    )
    mixed = [node for node, count in sums.items() if count > 1]
    if not mixed:
        return None
    found = [misses[node] for each in mixed for node in _moved(each) if node in misses]
    return f"almost a rotation: {max(found, key=lambda miss: miss.rank, default=_NO_PAIRS)}"


def unsupported_rotations(
    misses: dict[Node, NearMiss], norms: Collection[Node]
) -> Iterator[Declined]:
    """Leaves out those behind one of `norms`, which `near_miss` reports."""
    for node, miss in misses.items():
        if isinstance(miss, Unsupported) and not nodes.feeds(norms, node, ARITHMETIC | nodes.MOVES):
            yield Declined((Subject.of("rope_only", node),), str(miss))


def _parts_channels(node: Node, width: int) -> bool:
    if op(node) not in nodes.SLICES:
        return False
    source = argument(node, "self")
    dim = argument(node, "dim") % nodes.value(source).dim()
    return at_most(product(nodes.shape(source)[dim + 1 :]) + 1, width)


def _moves(node: Node) -> bool:
    return op(node) in nodes.MOVES


def _moved(node: Node) -> list[Node]:
    """`node`, and the nodes that it is moved into."""
    return [node, *sorted(nodes.nearby(node, lambda n: filter(_moves, n.users), nodes.HORIZON))]
