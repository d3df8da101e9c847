"""Runs the rewritten FX graph itself, on the reference ops. No code is generated."""

import contextlib
import copy
import inspect
from collections import Counter
from dataclasses import dataclass, field

import torch
from functorch.compile import make_boxed_func
from harness import everywhere, relative_error
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves, tree_map_only

from fx_fusion._compiler import pipeline
from fx_fusion._config import current_settings
from fx_fusion.patterns.graph import nodes


class _HookDone(BaseException):
    pass


@dataclass
class Rewritten:
    """`before` is the graph that the pre hook was given, and `after` the one that it left."""

    output: object = None
    before: torch.fx.Graph = None
    after: torch.fx.Graph = None
    rows: list = field(default_factory=list)
    inputs: list = field(default_factory=list)  # the names of the graph's placeholders

    @property
    def fused(self):
        return dict(Counter(row.kind for row in self.rows if row.fused))

    @property
    def reasons(self):
        return [row.reason for row in self.rows if row.reason and row.kind != "norm"]

    @property
    def launches(self):
        return [name for name in self._calls() if name.startswith("fx_fusion.")]

    @property
    def leftovers(self):
        """The ops that Inductor would still need a pass of its own for."""
        library = ("fx_fusion.", "aten.mm", "aten.addmm", "attention")
        names = [name for name in self._calls() if not any(each in name for each in library)]
        return [name.split(".")[1] for name in names]

    def _calls(self):
        calls = [node for node in self.after.nodes if hasattr(node.target, "overloadpacket")]
        calls = [node for node in calls if not _works_on_a_python_float(node)]
        return [str(n.target) for n in calls if nodes.reads_values(n) and not nodes.is_view(n)]


def _works_on_a_python_float(node):
    """Under `dynamic=True`, torch 2.16 spells `-limit` with tensors of no dimensions."""
    around = (node, *node.all_input_nodes) if node.all_input_nodes else node.users
    values = [each.meta.get("val") for each in around]
    are_numbers = all(isinstance(x, torch.Tensor) and x.dim() == 0 for x in values)
    return are_numbers and any(x.dtype == torch.float64 for x in values)


def rewritten(function, *args, dynamic=False, fullgraph=True, **kwargs):
    result = Rewritten()

    def inner_compile(module, inputs, **context):
        def hook(graph):
            result.before, result.after = copy.deepcopy(graph), graph
            result.rows += [each.row for each in pipeline.fuse(graph, current_settings())]
            graph.lint()
            if graph is module.graph:  # and not the body of a higher-order op
                raise _HookDone

        compile_fx.view_to_reshape(module)
        with enable_python_dispatcher(), torch.no_grad(), contextlib.suppress(_HookDone):
            mode = compile_fx.fake_tensor_prop(module, inputs)
            with V.set_fake_mode(mode), compile_fx.config.patch(post_grad_custom_pre_pass=hook):
                compile_fx._recursive_post_grad_passes(module, True)
        module.recompile()
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        result.inputs = [name.removeprefix("l_").rstrip("_") for name in names]
        patches = {"fx_graph_cache": False, "shape_padding": False}
        return compile_fx.compile_fx(module, inputs, inner_compile, config_patches=patches)

    torch._dynamo.reset()
    with everywhere(), torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)
        result.output = compiled(*args, **kwargs)
    return result


def checked(function, *args, dynamic=False):
    """Like `rewritten`, and fails unless each result is as close to float64 as eager's is."""
    result, eager = rewritten(function, *args, dynamic=dynamic), function(*args)
    exact = function(*tree_map_only(torch.Tensor, _widened, args))
    for got, want, truth in zip(*map(tree_leaves, (result.output, eager, exact)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert relative_error(got, truth) <= 1.1 * relative_error(want, truth) + 1e-6
    return result


def _widened(x):
    return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x


def inputs_of(function, dtype=torch.bfloat16, **sizes):
    """Random arguments, shaped as the annotations say: `x: "B S 3*C"`, `cos: "S D float32"`."""
    sizes = {"B": 3, "S": 10, "T": 7, "H": 4, "D": 16, **sizes}
    sizes["C"] = sizes["H"] * sizes["D"]
    inputs = []
    for parameter in inspect.signature(function).parameters.values():
        words = parameter.annotation.split()
        own = getattr(torch, words.pop()) if words and words[-1][0].islower() else dtype
        shape = [int(eval(word, sizes)) for word in words]
        is_mask = own == torch.bool
        inputs.append(torch.randn(shape) > 0 if is_mask else torch.randn(shape, dtype=own))
    return inputs
