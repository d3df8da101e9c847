"""The backward of a GELU behind a bias that is learned."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from blocks import BATCH, TOKENS, WIDTH, assert_close, modulate
from harness import DEVICES, Compiled, everywhere, relative_error
from torch._inductor.utils import run_and_get_code
from trained import Graphs, check, check_token_counts, step

import fx_fusion

tanh_gelu = partial(F.gelu, approximate="tanh")


def mlp(x, scale, shift, up, bias, down, function=tanh_gelu, norm=modulate):
    return function(F.linear(norm(x, scale, shift), up, bias)) @ down


def arguments(tokens=TOKENS, hidden=48, dtype=torch.float32, device="cpu"):
    row = (BATCH, 1, WIDTH)
    shapes = (BATCH, tokens, WIDTH), row, row, (hidden, WIDTH), (hidden,), (hidden, WIDTH)
    return [(torch.randn(x, dtype=dtype, device=device) / 4).requires_grad_() for x in shapes]


def functions(graphs):
    return [form.pieces[0].function for form in graphs.forms("activation_backward")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("function", "name"), [(tanh_gelu, "gelu_tanh"), (F.gelu, "gelu")])
def test_one_kernel_gives_the_gradient_and_the_bias(function, name, dtype):
    block, args, graphs = partial(mlp, function=function), arguments(dtype=dtype), Graphs()
    _, got = step(torch.compile(block, backend=graphs, fullgraph=True), args)
    _, want = step(block, [x.double() for x in args])
    assert functions(graphs) == [name]
    assert max(map(relative_error, got, want)) < 4 * torch.finfo(dtype).eps


def test_one_graph_serves_every_token_count():
    graphs = check_token_counts(mlp, arguments)
    assert (graphs.count, functions(graphs)) == (1, ["gelu_tanh"])


@pytest.mark.parametrize("device", DEVICES)
def test_it_works_in_place_on_part_of_a_concatenation(device):
    def block(x, scale, shift, up, bias, down):
        hidden = tanh_gelu(F.linear(modulate(x, scale, shift), up, bias))
        return torch.cat([x, hidden], -1) @ torch.cat([down, down])[: WIDTH + len(bias)]

    args = arguments(hidden=WIDTH, device=device)
    with everywhere():
        compiled = torch.compile(block, backend="fx_fusion")
        got, sources = run_and_get_code(step, compiled, args)
    assert "activation_backward_" in Compiled(got, "\n".join(sources)).ops
    assert_close(got, step(block, args))


class AlmostGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (
            0.5 * (1 + torch.erf(x * 0.5**0.5)) + x * 0.399 * torch.exp(x * x * -0.5)
        )


@pytest.mark.parametrize(
    "function",
    [F.silu, torch.tanh, AlmostGelu.apply, lambda x: F.gelu(x) * x, lambda x: F.gelu(2 * x)],
)
def test_any_other_function_is_left(function):
    assert functions(check(partial(mlp, function=function), *arguments())) == []


def test_what_would_not_pay_is_left():
    frozen = arguments()
    frozen[4].requires_grad_(False)
    assert functions(check(mlp, *frozen)) == functions(check(mlp, *arguments(hidden=12))) == []


def test_a_graph_without_a_site_is_left():
    assert check(partial(mlp, norm=lambda x, *_: x), *arguments()).backward == []


def test_the_flag_turns_it_off():
    with fx_fusion.config.patch(linear_gelu=False):
        assert functions(check(mlp, *arguments())) == []
