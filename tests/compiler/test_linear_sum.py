"""Layers with low-rank adapters."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from blocks import assert_close, check, steps
from direct_on_cpu import directly
from harness import DEVICES, everywhere, relative_error, run_compiled
from rewritten import rewritten

import fx_fusion
from fx_fusion._fusions.linear_sum.op import linear_sum

WIDTH, RANK = 64, 8


@pytest.fixture(params=DEVICES)
def device(request):
    with directly(request.param), everywhere(), torch.no_grad():
        yield request.param


def new(*shape, device="cpu", dtype=torch.float32):
    return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)


def layer(inputs=WIDTH, **like):
    """The weight, the bias, and an adapter's two matrices."""
    shapes = (WIDTH, inputs), (WIDTH,), (RANK, inputs), (WIDTH, RANK)
    return [new(*shape, **like) for shape in shapes]


def low(x, down, up):
    return F.linear(F.linear(x, down), up)


def lora(x, weight, bias, down, up, scale=0.5):
    return F.linear(x, weight, bias) + low(x, down, up) * scale


def fp8_linear(x, weight):
    x, weight = (each.flatten(0, -2).to(torch.float8_e4m3fn) for each in (x, weight))
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float32)


def fp8_linear_v2(x, weight):
    x, weight = (each.flatten(0, -2).to(torch.float8_e4m3fn) for each in (x, weight))
    scale = torch.ones((), device=x.device), F.ScalingType.TensorWise
    return F.scaled_mm(x, weight.T, *scale, *scale, output_dtype=torch.float32)


WHOLE = {
    "plain": lora,
    "no bias": lambda x, w, b, d, u: lora(x, w, None, d, u),
    "no scale": lambda x, w, b, d, u: F.linear(x, w, b) + low(x, d, u),
    "adapter first": lambda x, w, b, d, u: -2 * low(x, d, u) + F.linear(x, w, b),
    "two scales": lambda x, w, b, d, u: F.linear(x, w, b) + low(x, d, u) * 3 * 0.1,
    "tensor scale": lambda x, w, b, d, u: lora(x, w, b, d, u, b[0]),
    "two adapters": lambda x, w, b, d, u: lora(x, w, b, d, u) + low(x, w[:4], w[:, :4]) * 2,
    "bias apart": lambda x, w, b, d, u: x @ w.T + b + low(x, d, u),
    "fp8 base": lambda x, w, b, d, u: fp8_linear(x, w).view_as(x) + low(x, d, u) * 0.5,
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_sum_is_no_pass(name):
    x, weights = new(2, 5, WIDTH), layer()
    result = rewritten(WHOLE[name], x, *weights)
    assert result.fused == {"linear_sum": 1}
    assert "add" not in result.leftovers
    assert_close(result.output, WHOLE[name](x, *weights))


def _shares_the_base(x, w, b, d, u):
    base = F.linear(x, w, b)
    return base + low(x, d, u) * 0.5, base


def _shares_the_adapter(x, w, b, d, u):
    term = low(x, d, u)
    return F.linear(x, w, b) + term * 0.5, term


def _shares_a_partial_sum(x, w, b, d, u):
    first = lora(x, w, b, d, u)
    return first + low(x, w[:4], w[:, :4]), first


ODD = {
    "shared base": _shares_the_base,
    "shared adapter": _shares_the_adapter,
    "shared partial sum": _shares_a_partial_sum,
    "broadcast adapter": lambda x, w, b, d, u: F.linear(x, w, b) + low(x[:1], d, u),
    "broadcast base": lambda x, w, b, d, u: F.linear(x[:, :1], w, b) + low(x, d, u),
    "scale for each channel": lambda x, w, b, d, u: lora(x, w, b, d, u, b),
    "scale with more dimensions": lambda x, w, b, d, u: lora(x, w, b, d, u, b[:1].view(1, 1, 1, 1)),
    "alpha": lambda x, w, b, d, u: torch.add(F.linear(x, w, b), low(x, d, u), alpha=3),
    "difference": lambda x, w, b, d, u: F.linear(x, w, b) - low(x, d, u),
    "transposed base": lambda x, w, b, d, u: (w @ w).T + low(w, d, u),
    "other rows": lambda x, w, b, d, u: F.linear(x, w[:32], b[:32]).view(5, 64) + low(x[0], d, u),
    "input as base": lambda x, w, b, d, u: x + low(x, d, u) * 2,
    "wider adapter": lambda x, w, b, d, u: x @ w + low(x.double(), d.double(), u.double()),
    "twice the same": lambda x, w, b, d, u: (term := low(x, d, u)) + term,
    "no tokens": lambda x, w, b, d, u: lora(x[:, :0], w, b, d, u),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_sum_keeps_its_answer(name):
    x, weights = new(2, 5, WIDTH), layer()
    assert_close(rewritten(ODD[name], x, *weights).output, ODD[name](x, *weights))


def test_two_plain_layers_are_left_alone():
    x, (weight, bias, *_) = new(5, WIDTH), layer()
    assert rewritten(lambda x: F.linear(x, weight, bias) + x.sin() @ weight, x).rows == []


def test_the_generated_code_is_three_matmuls_and_follows_new_weights(device):
    x, weights = new(2, 8, WIDTH, device=device), layer(device=device)
    assert [each for each in steps(check(lora, x, *weights)) if each != "alloc"] == [
        "mm",
        "linear_sum",
    ]
    compiled = torch.compile(lora, backend="fx_fusion")
    for _ in range(2):
        assert_close(compiled(x, *weights), lora(x, *weights))
        weights[3].normal_()


def test_an_fp8_base_is_added_to_in_place(device):
    compiled = check(WHOLE["fp8 base"], new(2, 8, WIDTH, device=device), *layer(device=device))
    assert compiled.ops == ["linear_sum_"]


@pytest.mark.parametrize("kind", ["adapted", "fp8"])
def test_the_joined_values_are_no_copy(device, kind):
    def values(x, weights):
        return lora(x, *weights) if kind == "adapted" else fp8_linear(x, weights[0]).view_as(x)

    def model(text, image, first, second):
        v = torch.cat([values(text, first), values(image, second)], 1)
        v = v.unflatten(-1, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(v, v, v)

    text, image = (new(1, tokens, WIDTH, device=device) for tokens in (16, 32))
    done = steps(check(model, text, image, layer(device=device), layer(device=device)))
    last_matmul = "linear_sum" if kind == "adapted" else "_scaled_mm"
    assert done.count(last_matmul) == 2
    assert done[done.index("attention") - 1] == last_matmul


def gelu_and_cat(x, first, second):
    q = x.unflatten(-1, (2, -1)).transpose(1, 2)
    attention = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
    return lora(torch.cat([attention, F.gelu(lora(x, *first), approximate="tanh")], -1), *second)


def errors(model, *args):
    """Ours and stock Inductor's, against float64, and what we compiled."""
    want = model(*torch.utils._pytree.tree_map(torch.Tensor.double, args))
    ours, stock = run_compiled(model, *args), torch.compile(model)(*args)
    return relative_error(ours.output, want), relative_error(stock, want), ours


@pytest.mark.parametrize("place", DEVICES)  # on the CPU the op itself, whose GELU is the tanh one
@torch.no_grad()
def test_the_gelu_and_the_concatenation_keep_their_matmuls(place):
    like = {"device": place, "dtype": torch.bfloat16}
    args = 8 * new(2, 256, WIDTH, **like), layer(**like), layer(2 * WIDTH, **like)
    ours, stock, compiled = errors(gelu_and_cat, *args)
    assert compiled.ops == ["linear_sum", "linear_cat", "linear_sum"]
    assert "kernel" not in steps(compiled)
    assert ours <= 1.1 * stock


def test_a_layer_without_a_bias_keeps_its_gelu():
    def model(x, weight):
        return F.linear(F.gelu(F.linear(x, weight), approximate="tanh"), weight)

    args = [new(rows, WIDTH, dtype=torch.bfloat16) for rows in (5, WIDTH)]
    result = rewritten(model, *args)
    assert result.launches == ["fx_fusion.linear_gelu.default"]
    torch.testing.assert_close(result.output, model(*args), rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_strict_insists_on_a_gelu_only_behind_a_plain_layer_with_a_bias(dtype):
    def gated(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh") * x

    x, (weight, bias, *_) = new(5, WIDTH, dtype=dtype), layer(dtype=dtype)
    with everywhere(strict=True):
        assert len(rewritten(gated, x, weight, None).reasons) == 1
        with pytest.raises(Exception, match="strict is set"):
            rewritten(gated, x, weight, bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_no_more_than_inductors(device, dtype):
    like = {"device": device, "dtype": dtype}
    ours, stock, compiled = errors(lora, 8 * new(512, WIDTH, **like), *layer(**like))
    assert compiled.ops == ["linear_sum"]
    assert ours <= 1.1 * stock


@pytest.mark.parametrize(("up", "scale", "ops"), [(10, 1, ["linear_sum"]), (6.5, 2, [])])
def test_float16_near_its_limit(device, up, scale, ops):
    """The scaled adapter gives 64000, or 83200, and the base takes 51100 back."""
    x = torch.full((32, WIDTH), 100.0, device=device).half()
    weight, down = torch.full_like(x[:1], -8).repeat(WIDTH, 1), torch.ones_like(x[:RANK]) / 8
    args = x, weight, x[0], down, torch.full_like(weight[:, :RANK], up)
    ours, stock, compiled = errors(lambda *args: lora(*args, scale=scale), *args)
    assert compiled.ops == ops
    assert ours <= 1.1 * stock


@pytest.mark.parametrize("adapter_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_norm_reads_an_adapter_beside_scaled_weights(adapter_dtype):
    def model(x, weight, bias, down, up, columns, scale):
        base = F.linear(x, weight) * columns + bias
        total = (base + low(x.to(adapter_dtype), down, up) * 0.5).to(x.dtype)
        return F.layer_norm(total, (WIDTH,)) * (1 + scale)

    x, (weight, bias, down, up) = 8 * new(2, 5, WIDTH), layer()
    args = [each.bfloat16() for each in (x, weight, bias, down, up, bias + 1, new(2, 1, WIDTH))]
    args[3:5] = (each.to(adapter_dtype) for each in args[3:5])
    result = rewritten(model, *args)
    assert result.fused == {"linear_sum": 1, "modulate": 1}
    assert not {"add", "mul"} & set(result.leftovers)
    assert relative_error(result.output, model(*args)) < 1e-2


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("addend", [None, (WIDTH,), (5, WIDTH)], ids=str)
def test_the_op_itself(place, gelu, addend):
    xs = [new(5, width, device=place) for width in (RANK, WIDTH)]
    weights = [new(width, WIDTH, device=place) for width in (RANK, WIDTH)]
    start = new(*addend, device=place) if addend else None
    want = 2 * xs[0] @ weights[0] + xs[1] @ weights[1] + (start if addend else 0)
    want = F.gelu(want, approximate="tanh") if gelu else want
    terms = xs, weights, [2, 1], gelu
    with torch.autocast(place, torch.bfloat16) if gelu else contextlib.nullcontext():
        assert_close(linear_sum(start, *terms), want)
    torch.library.opcheck(
        linear_sum, (start, *terms), test_utils=("test_schema", "test_faketensor")
    )
    if addend == want.shape:
        torch.ops.fx_fusion.linear_sum_(start, *terms)
        assert_close(start, want)


@pytest.mark.parametrize("scale", [0.0, 1e-60])
def test_an_adapter_that_is_scaled_away_still_gives_its_nan(device, scale):
    x, weights = new(2, 16, WIDTH, device=device), layer(device=device)
    weights[3][0, 0] = torch.nan
    got = run_compiled(lambda *args: lora(*args, scale), x, *weights).output
    torch.testing.assert_close(got, lora(x, *weights, scale), equal_nan=True)


def test_complex_matmuls_are_no_adapter(device):
    like = {"device": device, "dtype": torch.complex64}
    x, (weight, _, down, up) = new(16, WIDTH, **like) * 1j, layer(**like)
    assert check(lambda x: x @ weight + x @ down.T @ up.T, x).ops == []


@pytest.mark.skipif(torch.__version__ < "2.16", reason="in 2.11, Dynamo cannot trace F.scaled_mm")
def test_the_second_fp8_matmul_is_a_base_as_the_first_is():
    def model(x, weight, down, up):
        return fp8_linear_v2(x, weight) + low(x, down, up)

    weight, _, down, up = layer(device="meta")
    with torch.no_grad():
        (row,) = fx_fusion.explain(model, new(16, WIDTH, device="meta"), weight, down, up).sites
    assert (row.kind, row.in_place) == ("linear_sum", True)
