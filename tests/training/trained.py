"""Runs a training step through our passes, and compares its gradients with eager's."""

import copy
from dataclasses import dataclass, field

import torch
from blocks import assert_close, strides
from final_graphs import compile_without_codegen, names_of
from harness import everywhere
from torch.utils._pytree import tree_leaves

from fx_fusion._compiler import passes
from fx_fusion._config import current_settings
from fx_fusion._forms import codec


@dataclass
class Graphs:
    """A backend that runs the graphs as Inductor's passes leave them, with no code generated."""

    forward: list = field(default_factory=list)  # our ops in it
    backward: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # the nodes of both
    count: int = 0

    def __call__(self, module, inputs):
        self.count += 1
        with everywhere():
            hooks = passes.hooks(current_settings(), {})
        return compile_without_codegen(module, inputs, hooks, self._note)

    def _note(self, calls, is_backward):
        self.calls += calls
        (self.backward if is_backward else self.forward).extend(names_of(calls))

    def __eq__(self, other):
        return self is other

    @property
    def kernels(self):
        return [each for each in self.backward if each.endswith("_backward")]

    def forms(self, name):
        calls = (node.args for node in self.calls if names_of([node]) == [name])
        return [codec.bind(text, [*inputs, *operands]) for inputs, operands, text in calls]


def step(function, args, weights=(), seed=0):
    """The results, and the gradient of each tensor that requires one. Incoming ones have mean 1."""
    results = tree_leaves(function(*args))
    leaves = [x for x in (*args, *weights) if x.requires_grad]
    learned = [each for each in results if each.requires_grad]
    draw = torch.Generator().manual_seed(seed)
    seeds = [(1 + torch.randn(x.shape, generator=draw).bfloat16()).to(x) for x in learned]
    return results, torch.autograd.grad(learned, leaves, seeds, allow_unused=True)


def check(function, *args):
    """All that a caller can see must be as in eager. Returns the graphs."""
    graphs = Graphs()
    got, want = (
        step(each, copy.deepcopy(args))
        for each in (torch.compile(function, backend=graphs, fullgraph=True), function)
    )
    assert [(x.requires_grad, strides(x)) for x in got[0]] == [
        (x.requires_grad, strides(x)) for x in want[0]
    ]
    assert_close(got, want)
    return graphs


def check_token_counts(function, arguments):
    """`arguments(tokens)` has the tokens in dimension 1 of its first. Returns the graphs."""
    graphs = Graphs()
    compiled = torch.compile(function, backend=graphs)
    for tokens in (5, 16, 77):
        args = arguments(tokens)
        torch._dynamo.mark_dynamic(args[0], 1)
        assert_close(step(compiled, args), step(function, args))
    return graphs
