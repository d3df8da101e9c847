"""What only looks like a site keeps eager's answer, and no graph makes the recogniser raise."""

# ruff: noqa: F722, F821

import pytest
import torch
import torch.nn.functional as F
from harness import everywhere
from rewritten import checked, inputs_of, rewritten
from spelled_adaln import ROW, X, ln, modulate
from spelled_norm_rope import EPS, LOW, Q, adjacent, halves, inverse_rms, rms
from torch.fx.experimental.proxy_tensor import make_fx

from fx_fusion._compiler import pipeline
from fx_fusion._config import current_settings


def along(dim, x, cos, sin):
    a, b = x.chunk(2, dim)
    return x * cos + torch.cat([-b, a], dim) * sin


def statistic(x, dim=-1):
    return torch.rsqrt(x.square().mean(dim, keepdim=True) + EPS)


def deviation(x):
    return (x.var(-1, keepdim=True) + EPS).sqrt()


def partner(x):
    return torch.cat([-x[..., 2:], x[..., :2]], -1)


# Each is a function of x, y, cos and sin, with the sites that really are in it.
ROPE, BOTH, ADALN = {"rope_only": 1}, {"norm_rope": 1}, {"modulate": 1}
LOOK_ALIKES = {
    "norm over heads": (lambda x, y, c, s: halves(x * statistic(x, 2), c, s), ROPE),
    "statistic of another tensor": (lambda x, y, c, s: halves(x * statistic(y), c, s), ROPE),
    "statistic of another row": (
        lambda x, y, c, s: halves(x * statistic(x).transpose(1, 2), c, s), ROPE),
    "statistic without keepdim": (lambda x, y, c, s: halves(x * statistic(x)[..., 0], c, s), ROPE),
    "statistic of half the row": (lambda x, y, c, s: halves(x * statistic(x[..., :2]), c, s), ROPE),
    "statistic twice": (lambda x, y, c, s: halves(x * statistic(x).square(), c, s), ROPE),
    "divided by the reciprocal": (lambda x, y, c, s: halves(x / statistic(x), c, s), ROPE),
    "product in place of a square": (
        lambda x, y, c, s: halves(x * ((x * x.mT).mean(-1, True) + 9).rsqrt(), c, s), ROPE),
    "eps outside the root": (
        lambda x, y, c, s: halves(x / (x.square().mean(-1, True).sqrt() + EPS), c, s), ROPE),
    "variance without centring": (
        lambda x, y, c, s: halves(x / deviation(x), c, s), ROPE),
    "mean of another axis": (
        lambda x, y, c, s: halves((x - x.mean(1, True)) / deviation(x), c, s), ROPE),
    "unbiased variance": (
        lambda x, y, c, s: halves((x - x.mean(3, True)) / deviation(x), c, s), BOTH),
    "weight along the heads": (lambda x, y, c, s: halves(rms(x) * y[0, 0, 0, :, None], c, s), BOTH),
    "table transposed": (lambda x, y, c, s: halves(rms(x), c.mT, s.transpose(0, 2)), BOTH),
    "norm of transposed channels": (lambda x, y, c, s: halves(rms(x.mT).mT, c, s), ROPE),
    "halves of the tokens": (lambda x, y, c, s: along(1, x, c, s), {}),
    "halves of the heads": (lambda x, y, c, s: along(2, x, c, s), {}),
    "partner from another tensor": (lambda x, y, c, s: x * c + partner(y) * s, {}),
    "partner from another head": (lambda x, y, c, s: x * c + partner(x.transpose(1, 2)) * s, {}),
    "partner from the next token": (lambda x, y, c, s: x * c + partner(x.roll(1, 1)) * s, {}),
    "channels reversed": (lambda x, y, c, s: x * c + x.flip(-1) * s, {}),
    "channels rolled by one": (lambda x, y, c, s: x * c + x.roll(1, -1) * s, {}),
    "partner before the norm": (lambda x, y, c, s: rms(x) * c + partner(x) * s, ADALN),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike(name, whether_or_not_it_pays):
    function, sites = LOOK_ALIKES[name]
    inputs = [torch.randn(4, 4, 4, 4) for _ in range(4)]  # no shape tells the axes apart
    assert checked(function, *inputs).fused == sites


def in_chunks(x, cos, sin, second=halves, order=(0, 1), tables=(0, 1)):
    chunks, cos, sin = (each.chunk(2, -1) for each in (x, cos, sin))
    parts = zip((halves, second), order, tables, strict=True)
    return torch.cat([rotate(chunks[i], cos[j], sin[j]) for rotate, i, j in parts], -1)


@pytest.mark.parametrize(
    ("change", "sites"),
    [
        ({}, 1),
        ({"tables": (1, 1)}, 1),
        ({"tables": (1, 0)}, 2),
        ({"order": (1, 0)}, 2),
        ({"order": (0, 0)}, 2),
        ({"second": adjacent}, 2),
        ({"second": lambda x, c, s: halves(x, c, -s)}, 2),
        ({"second": lambda x, c, s: halves(x, s, c)}, 2),
        ({"second": lambda x, c, s: -halves(x, c, s)}, 2),
    ],
)
def test_chunks_are_one_rotation_only_if_they_are_alike(change, sites, whether_or_not_it_pays):
    inputs = [torch.randn(2, 2, 2, 8) for _ in range(3)]
    assert checked(lambda *args: in_chunks(*args, **change), *inputs).fused == {"rope_only": sites}


# Each is a function of a rounding, x, y, cos and sin.
ROUNDINGS = {
    "input": lambda r, x, y, c, s: halves(rms(r(x)), c, s),
    "statistic": lambda r, x, y, c, s: halves(x * r(inverse_rms(x)), c, s),
    "squares": lambda r, x, y, c, s: halves(x * (r(x * x).mean(-1, True) + EPS).rsqrt(), c, s),
    "weight": lambda r, x, y, c, s: halves(rms(x) * r(y[0, 0, 0]), c, s),
    "norm": lambda r, x, y, c, s: halves(r(rms(x)), c, s),
    "table": lambda r, x, y, c, s: halves(rms(x), r(c), s),
    "product": lambda r, x, y, c, s: r(x * c) + partner(x) * s,
    "partner": lambda r, x, y, c, s: x * c + partner(r(x)) * s,
    "result": lambda r, x, y, c, s: r(halves(rms(x), c, s)),
    "modulated norm": lambda r, x, y, c, s: r(ln(x)) * (1 + c) + s,
    "scale": lambda r, x, y, c, s: ln(x) * r(1 + c) + s,
    "gate": lambda r, x, y, c, s: modulate(x + y * r(c[:1].tanh()), c, s),
    "gated product": lambda r, x, y, c, s: modulate(x + r(y * c), c, s),
    "residual sum": lambda r, x, y, c, s: modulate(r(x + y * c), c, s),
    "stored sum": lambda r, x, y, c, s: (r(total := x + y * c), modulate(total, c, s)),
}


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_narrowing_cast_is_kept(name, dtype):
    def rounded(x):
        # Inductor itself drops a cast that is undone at once, but not with a view between.
        return x.to(dtype)[None].float()[0]

    inputs = [torch.randn(4, 4, 4, 4) for _ in range(4)]
    result = rewritten(lambda *args: ROUNDINGS[name](rounded, *args), *inputs)
    torch.testing.assert_close(result.output, ROUNDINGS[name](rounded, *inputs))


def test_a_cast_to_float8_stays_behind_the_site():
    def function(x: X, scale: ROW, shift: ROW):
        return modulate(x, scale, shift).to(torch.float8_e4m3fn)

    result = checked(function, *inputs_of(function, torch.float32))
    assert (result.fused, result.leftovers) == ({"modulate": 1}, ["convert_element_type"])


@pytest.mark.parametrize(
    "activation",
    [
        F.gelu,
        lambda h: h * torch.sigmoid(1.702 * h),
        lambda h: 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.044715 * h**3))),
        lambda h: F.gelu(h.mT, approximate="tanh"),
    ],
    ids=["exact", "quick", "other slope", "transposed"],
)
def test_other_activations_are_no_tanh_gelu(activation):
    inputs = [torch.randn(shape).bfloat16() for shape in ((8, 8), (8, 8), (8,))]
    assert checked(lambda *args: activation(F.linear(*args)), *inputs).rows == []


def scaled_product(q: Q, cos: LOW, sin: LOW):
    a, b = (x := rms(q)).chunk(2, -1)
    return x * cos + 0.5 * (torch.cat([-b, a], -1) * sin)


def pairs_change_places(q: Q, cos: "S 1 D/2", sin: "S 1 D/2"):
    x = rms(q)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def pairs_change_places_with_no_norm(q: Q, cos: "S 1 D/2", sin: "S 1 D/2"):
    a, b = q[..., 0::2], q[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def linear_attention(q: Q, state: "B H D D"):
    return rms(q).relu().transpose(1, 2) @ state


def four_dimensions_of_rows(q: "B S T H D", cos: "S 1 H D", sin: "S 1 H D"):
    return halves(q, cos, sin)


def four_tables(q: Q, t0: "D/2", t1: "D/2", t2: "D/2", t3: "D/2"):
    a, b = rms(q).chunk(2, -1)
    return torch.cat([a * t0 + b * t1, a * t2 + b * t3], -1)


def rounded_to_bfloat16(q: Q, cos: LOW, sin: LOW):
    return adjacent(rms(q).bfloat16().flatten().float().view(q.shape), cos, sin)


def result_in_float64(q: Q, table: "S 1 D/2 complex128"):
    return torch.view_as_real(torch.view_as_complex(q.double().unflatten(-1, (-1, 2))) * table)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (scaled_product, "fold that number into the table"),
        (pairs_change_places, "in the input as in the result"),
        (pairs_change_places_with_no_norm, "in the input as in the result"),
        (linear_attention, "into the elementwise op after it"),
        (four_dimensions_of_rows, "its layout is not one of rows"),
        (four_tables, "keep cos in one, sin in one"),
        (rounded_to_bfloat16, "rounds to torch.bfloat16"),
        (result_in_float64, "torch.float64"),
    ],
)
def test_a_near_miss_says_what_to_change(function, advice):
    result = checked(function, *inputs_of(function, torch.float32))
    assert [advice in reason for reason in result.reasons] == [True], result.reasons


def everything(x, cos, sin):
    """Each op that the recogniser looks for, on any tensor that has a last dimension."""
    normed = x * (((x * x).sum(-1, keepdim=True) / 4 + 1) ** -0.5)
    joined = torch.cat((x + cos * sin).chunk(2, -1), -1)
    return halves(x, cos, sin), halves(normed, cos, sin), normed * (1 + cos) + sin, joined.tanh()


def some(shape, dtype=torch.float32):
    return [(3 * torch.randn(shape)).to(dtype) for _ in range(3)]


def with_a_mask(x, cos, sin):
    keep = x[:, 0, 0] > 0
    return halves(rms(x[keep]), cos[0], sin[0]), modulate(x[keep], cos[:1], sin[:1])


def in_branches(x, cos, sin):
    branches = (lambda x: halves(rms(x), cos, sin)), (lambda x: modulate(x, cos, sin))
    return torch.cond(x.sum() > 0, *branches, (x,))


def of_scalars(x, cos, sin):
    normed = x * (x.square().mean(-1, keepdim=True) + 1).rsqrt()
    return normed * (1 + cos) + sin - x.flip(0).sum(0), torch.stack([x * cos - sin, x * sin + cos])


def with_bits(x, cos, sin):
    bits = x.view(torch.int32)
    return halves(rms((bits & -256).view(torch.float32)), cos.view(torch.int32) >> 28, sin > 0)


ODD = {
    "integer": (everything, some((2, 3, 4), torch.int64)),
    "bool": (lambda x, c, s: x * c + x.roll(2, -1) * s, some((2, 3, 4), torch.bool)),
    "complex": (everything, [torch.randn(2, 3, 4, dtype=torch.complex64) for _ in range(3)]),
    "float64": (everything, some((2, 3, 4), torch.float64)),
    "one dimension": (everything, some((4,))),
    "no rows": (everything, some((2, 0, 4))),
    "no batch": (everything, some((0, 3, 2, 4))),
    "no channels": (everything, some((2, 3, 0))),
    "odd width": (everything, some((2, 3, 5))),
    "one channel": (everything, some((2, 3, 1))),
    "seven dimensions": (everything, some((2, 2, 2, 2, 2, 2, 4))),
    "broadcast input": (everything, [x.expand(2, 3, 4) for x in some((3, 1))]),
    "scalars": (of_scalars, some(())),
    "sizes from data": (with_a_mask, some((6, 3, 4))),
    "branches": (in_branches, some((2, 3, 4))),
    "reinterpreted bits": (with_bits, some((2, 3, 4))),
}


@pytest.mark.parametrize("name", ODD)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_an_odd_graph_keeps_its_answer(name):
    function, inputs = ODD[name]
    torch.testing.assert_close(rewritten(function, *inputs).output, function(*inputs))


def test_sparse_tensors_are_passed_over():
    def function(x):
        y = torch.cat([x, x]).float()
        return (y * y + y).sum(1).sqrt()

    module = make_fx(function)(torch.randn(2, 2).double())
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.meta["val"] = torch.ones(node.meta["val"].shape).to_sparse()
    with everywhere():
        assert pipeline.fuse(module.graph, current_settings()) == []


def test_a_norm_over_time_is_not_specialised_on_its_length():
    def function(wave):
        return F.silu(F.layer_norm(wave, wave.shape[-1:]))

    graph = rewritten(function, torch.randn(3, 5, 40), dynamic=True).after
    assert not graph.output_node().args[0][0].meta["val"].shape[-1].node.expr.is_number


def test_a_width_that_is_marked_dynamic_stays_so():
    inputs = [torch.randn(3, 5, 8) for _ in range(3)]
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 2)
    assert checked(modulate, *inputs).fused == {}
