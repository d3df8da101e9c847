"""Traces a probe, and notes where autograd does not follow the maths."""

import contextlib
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, statically_known_true

from fx_fusion._autograd.probe import (
    TRACED,
    Call,
    Holder,
    Probe,
    Traced,
    example_of,
    examples_of,
    storages_of,
    tensors_in,
    traced,
)
from fx_fusion._fusions.builder import PROVENANCE
from fx_fusion._torch import autograd, dtensors
from fx_fusion._torch.autograd import FunctionalTensor, tree_map_only
from fx_fusion._torch.graphs import mark_as_probe

# Of the transforms, those for grad modes or `vmap`, within which all is opaque.
_HARMLESS = re.compile("grad_mode|vmap|batch_dim|lazy_load_decompositions")
_INPUTS = ("placeholder", "get_attr")  # under `freezing`, weights are attributes


class _Done(BaseException):
    """Leaves AOTAutograd, which has nothing more to do."""


def is_for_training(graph: Graph) -> bool:
    """Whether `graph` is a whole one from Dynamo, and computes something that needs a gradient."""
    is_whole = any("grapharg" in node.meta for node in graph.find_nodes(op="placeholder"))
    # With gradients off, a view of a weight still says that it requires one.
    if not (is_whole and (torch.is_grad_enabled() or autograd.switches_gradients(graph))):
        return False
    calls = (node for node in graph.nodes if node.op not in _INPUTS)
    return any(x.requires_grad for node in calls for x in tensors_in(example_of(node)))


def trace(graph: Graph) -> Probe:
    module: Any = graph.owning_module
    recorders: list[_Recorder] = []
    attributes = [node for node in graph.nodes if node.op == "get_attr" and examples_of(node)]
    given = [*attributes, *graph.find_nodes(op="placeholder")]

    def run(*inputs: Any) -> Any:
        known, arguments = dict(zip(attributes, inputs, strict=False)), inputs[len(attributes) :]
        # AOTAutograd runs a function once to learn of its effects, and then traces it.
        if (mode := get_proxy_mode()) is None:
            results = _Inlining(module).run(*arguments, initial_env=known)
            return [x.detach() for x in tensors_in(results)]
        recorders.append(recorder := _Recorder(mode.tracer))
        recorder.finish(_Interpreter(module, recorder).run(*arguments, initial_env=known), inputs)
        raise _Done

    with contextlib.suppress(_Done), torch.set_grad_enabled(torch.is_grad_enabled()):
        autograd.call_traced(run, list(map(example_of, given)))
    (recorder,) = recorders
    recorder.probe.input_storages.update(*map(storages_of, given))
    mark_as_probe(recorder.probe.graph)
    return recorder.probe


def _has_one_value_a_row(x: Tensor) -> bool:
    return x.dim() > 0 and statically_known_true(x.shape[-1] == 1)


def _is_a_transform(node: Node) -> bool:
    name = f"{_module_of(node)}.{getattr(node.target, '__name__', '')}"
    return name.startswith(autograd.TRANSFORMS) and not _HARMLESS.search(name)


def _is_plain(node: Node) -> bool:
    """A subclass's own method, such as `full_tensor`, has a gradient of its own."""
    is_a_subclass_method = node.op == "call_method" and not hasattr(Tensor, str(node.target))
    return _module_of(node) in autograd.PLAIN_MODULES and not is_a_subclass_method


def _module_of(node: Node) -> str:
    if node.op == "call_method":
        return "torch"
    return str(getattr(node.target, "__module__", None)) if node.op == "call_function" else ""


class _Recorder:
    """Ties the nodes that the tracer adds to the node of Dynamo's graph that is running."""

    def __init__(self, tracer: Any) -> None:
        self.probe = Probe(tracer.graph)
        self.regions: dict[GraphModule, Any] = {}  # what each took and gave in its first call
        self._tracer, self._clock = tracer, itertools.count()
        self._call: Any = None
        self._shared_with_opaque: set[int] = set()  # storages

    def begin(self, node: Node, arguments: dict[Node, Any]) -> Call:
        is_plain = torch.is_grad_enabled() and not autograd.is_within_a_transform()
        self._call = call = Call(node, next(self._clock), is_plain)
        if _is_a_transform(node):
            self.probe.doubt = "its graph calls torch.autograd, or a transform of torch.func"
        for argument, value in arguments.items():
            if found := self._find(value):
                call.arguments[argument] = found
                is_written = self.probe.last_write(argument) >= 0
                # A write has its views traced anew, and one of them may be a `detach`.
                found.is_opaque |= is_written and not storages_of(argument).isdisjoint(
                    self._shared_with_opaque
                )
                _hold(found, Holder(argument, call.time - 1, value.requires_grad))
        return call

    def end(
        self, call: Call, arguments: dict[Node, Any], histories: Any, result: Any, is_plain: bool
    ) -> Any:
        """Returns what the nodes after it are to take for the result."""
        made = self._adopt()
        if not is_plain:
            for each in made:
                each.is_opaque = getattr(each.target, "namespace", "aten") in ("aten", "prims")
            result = tree_map_only(_is_traced, lambda x: self._apart(x, call), result)
        for argument, value in arguments.items():
            # `detach_` writes no value, but a site that read it later would lose its gradient.
            is_written = argument in call.arguments and (
                self._find(value) is not call.arguments[argument]
                or _history(value) != histories[argument]
            )
            storages = storages_of(argument)
            if is_written and not storages:
                self.probe.doubt = f"its graph writes to {argument.name}, whose storage is unknown"
            if is_written:
                self.probe.writes |= dict.fromkeys(storages, call.time)
            if not is_plain and (is_written or storages & storages_of(call.node)):
                self._shared_with_opaque |= storages
            if isinstance(value, Tensor) and autograd.is_watched(value):
                self.probe.doubt = "a tensor in its graph has a hook, or retains its gradient"
        self.note_result(call, result)
        return result

    def note_result(self, call: Call, result: Any) -> None:
        if found := self._find(result):
            call.result = found
            _hold(found, Holder(call.node, call.time, result.requires_grad))
            if [x.dtype for x in examples_of(call.node)] not in ([], [result.dtype]):
                self.probe.doubt = f"in its graph, {call.node.name} is not what Dynamo traced"
        if call.node.op == "placeholder" and not dtensors.is_dtensor(result):
            self.probe.inputs[call.node] = found.node.meta["val"] if found else result

    def assume(self, number: torch.SymFloat) -> float:
        self._call.assumed.append(number)
        return cast(float, number.node.hint)

    def barrier(self, x: Tensor) -> Tensor:
        """`x`, through a node that no site can contain."""
        alias = torch.ops.aten.alias.default(x)
        if not (found := self._find(alias)):
            return x  # a transform has wrapped it, and so the probe is in doubt anyway
        found.is_opaque = True
        return alias

    def finish(self, results: Any, inputs: Sequence[Any]) -> None:
        """An input counts as a result, for it may have been written.

        So does all that crosses a region's edge, as another call of it may show that to the caller.
        """
        seen = tensors_in((results, inputs, [*self.regions.values()]))
        inner = [x for each in seen for x in _inner_tensors(each)]
        graph = self.probe.graph
        graph.output([found.node for found in map(self._find, inner) if found])
        self._adopt()
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        graph.eliminate_dead_code(lambda x: x.is_impure() or bool(x.meta.get("unbacked_bindings")))

    def _apart(self, x: Tensor, call: Call) -> Tensor:
        found = self._find(x)
        is_passed_on = found and not (found.owner is call and found.is_opaque)
        return self.barrier(x) if is_passed_on and x.is_floating_point() else x

    def _find(self, value: Any) -> Traced | None:
        """The node that has the tensor's present value."""
        if not _is_traced(value):
            return None
        slot: Any = get_proxy_slot(dtensors.local(value).from_functional(), self._tracer, None)
        self._adopt()
        return traced(slot.proxy.node) if slot else None

    def _adopt(self) -> list[Traced]:
        nodes = reversed(self.probe.graph.nodes)
        made = [
            Traced(node, node.target, node.args, node.kwargs, self._call)
            for node in itertools.takewhile(lambda each: TRACED not in each.meta, nodes)
        ]
        meta = self._call.node.meta
        for each in made:
            each.node.meta |= {key: meta[key] for key in PROVENANCE if key in meta} | {TRACED: each}
        return made


def _hold(value: Traced, holder: Holder) -> None:
    """Not once it is detached, nor if a pass of Inductor's has made it, and so no write shows."""
    is_as_it_was = all(each.requires_grad == holder.requires_grad for each in value.holders[:1])
    if is_as_it_was and examples_of(holder.node):
        value.holders.append(holder)


def _inner_tensors(x: Any) -> list[Tensor]:
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = tensors_in([getattr(x, name) for name in x.__tensor_flatten__()[0]])
    return [each for part in parts for each in _inner_tensors(part)]


def _is_traced(x: Any) -> bool:
    return isinstance(dtensors.local(x), FunctionalTensor)


def _history(x: Any) -> Any:
    return (x.requires_grad, x.is_leaf) if isinstance(x, Tensor) else None


class _Inlining(PropagateUnbackedSymInts):
    """Called as an op, a `nested_compile_region` would be cached as it is before the graft."""

    def run(self, *args: Any, **options: Any) -> Any:
        """After an error the graph is traced again, and so no mode may stay on."""
        try:
            with autograd.leaving_transforms_on_error():
                return super().run(*args, **options)
        except Exception:
            for value in reversed(self.env.values()):
                if isinstance(value, torch.autocast | torch.inference_mode):
                    value.__exit__(None, None, None)
            raise

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.invoke_subgraph:
            body, _, *inputs = args
            return _Inlining(body).run(*inputs)
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            body, *inputs = args
            return _Inlining(body).run(*inputs)
        return super().call_function(target, args, kwargs)


class _Interpreter(_Inlining):
    def __init__(self, module: GraphModule, recorder: _Recorder) -> None:
        super().__init__(module)
        self._recorder = recorder

    def run_node(self, n: Node) -> Any:
        recorder, arguments = self._recorder, {x: self.env[x] for x in n.all_input_nodes}
        call = recorder.begin(n, arguments)
        if n.target is torch.ops.higher_order.tag_activation_checkpoint:
            (body, *inputs), _ = self.fetch_args_kwargs_from_env(n)
            return self._run_body(body, inputs)
        if n.target is torch.ops.higher_order.invoke_subgraph:
            (body, _, *inputs), _ = self.fetch_args_kwargs_from_env(n)
            if body not in recorder.regions:  # it is grafted once, so its later calls are opaque
                recorder.regions[body] = inputs, (results := self._run_body(body, inputs))
                return results
        given = tensors_in([*arguments.values()])
        had_gradients = any(x.requires_grad for x in given)
        histories = {argument: _history(value) for argument, value in arguments.items()}
        result = super().run_node(n)
        if n.op in (*_INPUTS, "output"):
            recorder.note_result(call, result)
            return result
        floats = [x for x in tensors_in(result) if x.is_floating_point() or x.is_complex()]
        is_plain = (
            (_is_plain(n) or dtensors.bridges_shards(given, result))
            and call.has_gradients_on
            and (example_of(n) is not None or not floats)
            and all(map(_is_traced, given))
            and all(x.requires_grad == had_gradients for x in floats)
        )
        return recorder.end(call, arguments, histories, result, is_plain)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A symbolic float that is added to one value a row may be an `eps`, which is a number."""
        if target is operator.add and any(map(_has_one_value_a_row, tensors_in(args))):
            args = [self._recorder.assume(x) if autograd.is_known_float(x) else x for x in args]
        return super().call_function(target, args, kwargs)

    def _run_body(self, body: GraphModule, inputs: Sequence[Any]) -> Any:
        """It is a graph of its own, so no site may reach into it or out of it."""

        def apart(x: Any) -> Any:
            is_number = isinstance(x, FunctionalTensor) and autograd.holds_a_float(
                x.from_functional()
            )
            return x if is_number else self._recorder.barrier(x)

        results = _Interpreter(body, self._recorder).run(*tree_map_only(_is_traced, apart, inputs))
        return tree_map_only(_is_traced, self._recorder.barrier, results)
