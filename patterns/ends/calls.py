"""A call of one of our kernels, as the start of a site that makes it again with other ends."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._forms import codec
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.site import Output, Site, Subject


class Call:
    """`form` holds whole views. `results` has the node of each result that is read, by number."""

    def __init__(self, node: Node) -> None:
        self.node, self.form = node, form_of(node)
        self.results: dict[Any, Node] = {user.args[1]: user for user in node.users}
        self._outputs = {x: Output(x, number) for number, x in self.results.items()}
        self._subjects: list[Subject] = []

    def absorb(self, kind: str, form: Any, *outputs: Output) -> None:
        """Goes on with `form`, which also computes `outputs`. With None, it changes nothing.

        If a result gets another value or dtype, the caller has seen that no reader of it minds.
        """
        if form is not None:
            self.form = form
            self._outputs |= {each.node: each for each in outputs}
            self._subjects.append(
                Subject.of(kind, outputs[0].node if outputs else min(self._outputs))
            )

    def drop_first_result(self, form: Any) -> None:
        """Goes on with a `form` that lacks it, as other sites take over its readers."""
        self.form, outputs = form, self._outputs.values()
        self._outputs = {x.node: Output(x.node, x.result - 1) for x in outputs if x.result}

    def sites(self) -> Iterator[Site[Any]]:
        """One, if anything has changed."""
        if self._subjects or len(self._outputs) < len(self.results):
            # Reversed, as the new call takes the source line of the last output.
            outputs, core = tuple(reversed(self._outputs.values())), frozenset({self.node})
            yield Site(self.form, outputs, tuple(self._subjects), core)


def calls_in(graph: Graph) -> dict[Node, Call]:
    """Those with one node for each result that is read."""
    found = filter(_takes_a_form, nodes.our_calls(graph))
    return {x: call for x in found if len((call := Call(x)).results) == len(x.users) > 0}


def form_of(node: Node) -> Any:
    """That of a functional call of one of our kernels, with whole views. Otherwise None."""
    if nodes.namespace(node) != "fx_fusion" or not _takes_a_form(node):
        return None
    arguments: Any = node.args
    inputs, operands, text = arguments
    return codec.bind(text, [*map(View.whole, (*inputs, *operands))])


def _takes_a_form(node: Node) -> bool:
    return len(node.args) == 3 and isinstance(node.args[2], str) and not nodes.writes(node)
