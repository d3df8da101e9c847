"""The graphs that a model runs between its graph breaks, joined into one."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.weak import WeakIdKeyDictionary


class Stitcher:
    """Follows each tensor from the graph that returns it to those that take it, and keeps none.

    What runs eagerly between two graphs is not seen: its results become inputs.
    """

    def __init__(self) -> None:
        self._root, self._graph = nn.Module(), Graph()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        self._node_of = WeakIdKeyDictionary()
        self._inputs: list[Tensor] = []
        self._results: list[Node] = []
        self._start = self._keep_grad_mode()

    def run(self, module: GraphModule, values: Sequence[Any], path: Callable[[Node], str]) -> Any:
        """Runs one of Dynamo's graphs, and appends it. `path` names the module of a node."""
        placeholders = module.graph.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, map(self._argument, values), strict=True))
        self._keep_grad_mode()
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = self._copy(node, module, copies, path(node))
        results = module(*values)
        returned: Any = map_arg(module.graph.output_node().args[0], copies.__getitem__)
        for node, result in zip(returned, results, strict=True):
            if isinstance(result, Tensor):
                self._node_of[result] = node
                self._results.append(node)
        return results

    def finish(self) -> tuple[GraphModule, list[Tensor]]:
        """The joined graph, and its inputs. It returns whatever no graph has read."""
        self._keep_grad_mode()
        self._graph.output(tuple(node for node in dict.fromkeys(self._results) if not node.users))
        return GraphModule(self._root, self._graph), self._inputs

    def _keep_grad_mode(self) -> Node:
        """A model may set it between two graphs."""
        return self._graph.call_function(torch._C._set_grad_enabled, (torch.is_grad_enabled(),))

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._node_of:
            with self._graph.inserting_before(self._start):
                self._node_of[value] = self._graph.placeholder(f"input_{len(self._inputs)}")
            self._inputs.append(self._fake_mode.from_tensor(value, static_shapes=True))
        return self._node_of[value]

    def _copy(self, node: Node, owner: GraphModule, copies: dict[Node, Any], path: str) -> Node:
        copy = self._graph.node_copy(node, copies.__getitem__)
        copy.meta = {
            "stack_trace": node.meta.get("stack_trace"),
            "nn_module_stack": {path: (path, nn.Module)},
        }
        if node.op in ("get_attr", "call_module"):
            copy.target = copy.name
            setattr(self._root, copy.name, operator.attrgetter(str(node.target))(owner))
        return copy
