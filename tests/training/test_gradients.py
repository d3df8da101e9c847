"""Sites in training graphs have eager's gradients, wherever autograd leaves the maths."""

import pytest
import torch
import torch.nn.functional as F
from blocks import (
    BATCH,
    HEAD,
    TOKENS,
    WIDTH,
    assert_close,
    heads,
    modulate,
    norm_rope,
    projection,
    rms_norm,
    rope,
    tables,
)
from harness import everywhere
from trained import Graphs, check, step

import fx_fusion

BOTH = ["norm_rope_backward", "adaln_backward"]
NAMES = ("x", "y", "gate", "scale", "shift", "weight", "cos", "sin")


def sites(x, y, gate, scale, shift, weight, cos, sin):
    total = x + gate * y
    return total, norm_rope(heads(modulate(total, scale, shift).sin()), cos, sin, weight)


def arguments(learned=NAMES[:-2], tokens=TOKENS):
    rows = [torch.randn(BATCH, count, WIDTH) for count in (tokens, tokens, 1, 1, 1)]
    tensors = *rows, torch.randn(HEAD), *tables(tokens=tokens)
    return [x.requires_grad_(name in learned) for name, x in zip(NAMES, tensors, strict=True)]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, BOTH) for name in NAMES[:5]), ("weight", BOTH[:1]), ("cos", []), ("sin", [])],
)
def test_each_argument_may_be_the_only_one_that_needs_a_gradient(name, kernels):
    graphs = check(sites, *arguments([name]))
    assert graphs.forward == ["adaln", "norm_rope"]
    assert graphs.kernels == kernels


def test_two_sites_get_one_gradient_and_the_backward_runs_twice():
    def loss(*args):
        total, q = sites(*args)
        return (sites(total, *args[1:])[1] + q).sum()

    args, graphs = arguments(), Graphs()
    got, want = (
        torch.compile(loss, backend=graphs)(*args),
        torch.autograd.grad(loss(*args), args[:6]),
    )
    for _ in range(2):
        assert_close(torch.autograd.grad(got, args[:6], retain_graph=True), want)
    assert set(graphs.kernels) == set(BOTH)


def test_keys_that_need_no_gradient_get_none():
    def model(q, k, weight, cos, sin):
        return norm_rope(heads(q), cos, sin, weight), norm_rope(heads(k), cos, sin)

    q, k, *_, weight, cos, sin = arguments(["x", "weight"])
    assert check(model, q, k, weight, cos, sin).kernels == BOTH[:1]


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def without_gradients(function, *args):
    with torch.no_grad():
        return function(*args)


def statistic_detached(x, scale, shift):
    return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + scale) + shift


def norm_without_gradients(x, scale, shift):
    return without_gradients(rms_norm, x) * (1 + scale) + shift + x


def custom_function_inside(x, scale, shift):
    return Halved.apply(rms_norm(x)) * (1 + scale) + shift


def first_read_without_gradients(x, scale, shift):
    out = modulate(x, scale, shift)
    return without_gradients(torch.sum, out), out.sin()


def result_written_later(x, scale, shift):
    out = modulate(x, scale, shift)
    first = out[:, 0]
    out.mul_(2)
    return out, first.sin()


def input_written_later(x, scale, shift):
    y = x.sin()
    out = rms_norm(y.clone()) * (1 + scale) + shift
    return out, y.add_(1)


def operand_detached(x, scale, shift):
    return modulate(x, scale.detach(), shift.data)


def one_plus_scale_without_gradients(x, scale, shift):
    return rms_norm(x) * without_gradients(torch.add, scale, 1) + shift


def custom_function_around(x, scale, shift):
    return Halved.apply(modulate(Halved.apply(x), Halved.apply(scale), shift)).sin()


def written_through_a_detached_view(x, scale, shift):
    own = scale.clone()
    own.detach().copy_(shift)
    return modulate(x, own, shift)


def detached_view_of_what_is_written(x, scale, shift):
    own = scale.clone()
    seen = own.detach()
    own.add_(shift)
    return modulate(x, seen, shift)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (statistic_detached, 0),
        (norm_without_gradients, 0),
        (custom_function_inside, 0),
        (first_read_without_gradients, 0),
        (result_written_later, 0),
        (input_written_later, 0),
        (operand_detached, 1),
        (one_plus_scale_without_gradients, 1),
        (custom_function_around, 1),
        (written_through_a_detached_view, 1),
        (detached_view_of_what_is_written, 1),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_autograd_is_not_bypassed(function, kernels):
    x, _, _, scale, shift, *_ = arguments()
    assert len(check(function, x, scale, shift).kernels) == kernels


def test_a_hook_within_a_site_is_called():
    def model(x, scale, shift):
        normed = rms_norm(x)
        normed.register_hook(lambda gradient: gradient / 2)
        return normed * (1 + scale) + shift

    x, _, _, scale, shift, *_ = arguments()
    compiled = torch.compile(model, backend=Graphs())
    assert_close(step(compiled, (x, scale, shift)), step(model, (x, scale, shift)))


def test_a_result_that_is_written_to_an_input_stays_that_input():
    def model(x, out, cos, sin):
        return out.copy_(rope(heads(x), cos, sin))

    x, *_, cos, sin = arguments()
    out = torch.zeros_like(heads(x))
    assert torch.compile(model, backend=Graphs())(x, out, cos, sin) is out
    assert_close(out, rope(heads(x), cos, sin))


def test_a_result_is_assembled_by_writes():
    def model(x, weight, cos, sin):
        q = rms_norm(heads(x), weight)
        q[:, 2:] = rope(q[:, 2:].clone(), cos[2:], sin[2:])
        return q.sin()

    x, *_, weight, cos, sin = arguments()
    assert check(model, x, weight, cos, sin).kernels == BOTH[:1]


def test_a_view_that_needs_eager_strides_follows():
    def model(x, cos, sin):
        q = rope(heads(x).transpose(1, 2).contiguous(), cos.transpose(0, 1), sin.transpose(0, 1))
        return F.scaled_dot_product_attention(q, q, q).view(-1, TOKENS, HEAD)

    x, *_, cos, sin = arguments()
    assert check(model, x, cos, sin).kernels == BOTH[:1]


def test_the_gradients_of_several_layers_accumulate_in_their_matmuls():
    def model(x, *weights):
        layers = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
        return [(x @ base + x @ down @ up * 0.5).sin() for base, down, up in layers]

    def layer():
        adapter = projection()[:, :4], projection()[:4]
        return projection(), *(each.clone().requires_grad_() for each in adapter)

    graphs = check(model, arguments()[0], *layer(), *layer())
    # One sum for x, and in each layer two matmuls that take the scaling on.
    assert graphs.backward.count("linear_sum") == 5


@pytest.mark.parametrize("is_fused", [False, True])
def test_gradients_of_one_size_accumulate_only_for_an_op_of_ours(is_fused):
    def model(x, scale, shift, first, second):
        x = modulate(x, scale, shift) if is_fused else x.sin()
        return (x @ first).sin(), (x @ second).sin()

    x, _, _, scale, shift, *_ = arguments()
    graphs = check(model, x, scale, shift, projection(), projection())
    assert graphs.backward.count("linear_sum") == is_fused


def test_explain_shows_both_directions_and_why_a_site_stays():
    x, _, _, scale, shift, *_ = args = arguments()
    with everywhere():
        report, written = (
            fx_fusion.explain(sites, *args),
            fx_fusion.explain(result_written_later, x, scale, shift),
        )
    assert [(row.kind, row.direction, row.fused) for row in report.sites] == [
        ("modulate", "forward", True),
        ("norm_rope", "forward", True),
        ("norm_rope", "backward", True),
        ("modulate", "backward", True),
    ]
    assert report.counts["modulate"] == 1 and "modulate, backward" in str(report)
    assert "may not be written later" in written.sites[0].reason


@pytest.mark.parametrize(
    "made",
    [torch.Tensor.double, lambda y: y.mT.contiguous()],
    ids=["cast", "copy of a view"],
)
def test_two_like_tensors_from_one_result_stay_two(made):
    def model(x, scale, shift):
        y = modulate(x, scale, shift)
        return made(y), made(y)

    x, _, _, scale, shift, *_ = arguments()
    graphs = Graphs()
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    got, want = (each(x, scale, shift) for each in (compiled, model))
    assert graphs.forward == ["adaln"]
    assert got[0].data_ptr() != got[1].data_ptr()
    assert_close(got, want)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="stock Inductor fails on it")
def test_control_flow_gets_even_the_stride_of_a_batch_of_one():
    def model(x, cos, sin):
        operands = norm_rope(x, cos, sin), x
        return torch.cond(x.sum() > 0, lambda y, x: y.sin(), lambda y, x: x.sin(), operands)

    x = torch.rand(2, TOKENS, 1, HEAD).permute(2, 1, 0, 3).requires_grad_()
    assert check(model, x, *(each[None] for each in tables())).kernels == ["norm_rope_backward"]
