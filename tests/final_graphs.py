"""Runs a graph as all of Inductor's passes leave it, writes in place included.

That spares a test the C++ compiler, and nothing else.
"""

import torch
from torch._inductor.compile_fx import compile_fx
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves

import fx_fusion
from fx_fusion._compiler.inplace import calls_in_place
from fx_fusion._torch import dry_run
from fx_fusion.patterns.graph import nodes


def compile_without_codegen(module, inputs, options, note):
    """`note(calls, is_backward)` is told of our ops in each graph."""

    def inner(graph, examples, is_inference=False, is_backward=False, **_):
        with dry_run.after_passes(graph, examples, is_inference):
            in_place = calls_in_place(graph.graph)
        note([x for x in graph.graph.nodes if nodes.namespace(x) == "fx_fusion"], is_backward)

        def run(arguments):
            return _Final(graph, in_place).boxed_run(arguments)

        run._boxed_call = True
        return run

    patches = options | {"fx_graph_cache": False, "shape_padding": False}
    with torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False):
        return compile_fx(module, inputs, inner, config_patches=patches)


def names_of(calls):
    return [nodes.op(each).__name__ for each in calls]


class _Final(Interpreter):
    def __init__(self, module, in_place):
        super().__init__(module)
        self._in_place = in_place

    def run_node(self, n):
        if n not in self._in_place:
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        returned = fx_fusion.inplace_map()[n.target](*args, **kwargs)
        results = [*tree_leaves(args[0]), *(returned or ())]  # ours write to their first argument
        return results[0] if nodes.is_tensor(n) else results
