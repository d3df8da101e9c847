"""Quantisers are found by their maths, and go into the op in front of them."""

import pytest
import torch
import torch.nn.functional as F
from harness import relative_error
from rewritten import rewritten
from spelled_quantisers import LOOK_ALIKES, QUANTISERS, with_a_stored_scale
from torch.utils._pytree import tree_leaves

import fx_fusion
from benchmarks import quantised
from benchmarks import spellings as sp
from fx_fusion._forms import codec

BATCH, TOKENS, WIDTH = 2, 5, 256
SETTINGS = [
    pytest.param(torch.bfloat16, False, id="bf16-static"),
    pytest.param(torch.float16, True, id="fp16-dynamic", marks=pytest.mark.slow),
    pytest.param(torch.float32, False, id="fp32-static", marks=pytest.mark.slow),
]


def rows(width=WIDTH, dtype=torch.bfloat16, tokens=TOKENS):
    return torch.randn(BATCH, tokens, width).to(dtype)


def assert_same_bits(got, want):
    for mine, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        torch.testing.assert_close(mine.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


def casts_left(result):
    casts = result.after.find_nodes(
        op="call_function", target=torch.ops.prims.convert_element_type.default
    )
    return sum(node.meta["val"].itemsize == 1 for node in casts)


def forms(result):
    calls = [node for node in result.after.nodes if str(node.target).startswith("fx_fusion.")]
    return [codec.decode(call.args[2])[1] for call in calls]


@pytest.mark.parametrize(("dtype", "dynamic"), SETTINGS)
@pytest.mark.parametrize("name", QUANTISERS)
def test_alone_it_has_eagers_bits(name, dtype, dynamic):
    x = rows(dtype=dtype)
    x[0, 1] *= 1e-3
    result = rewritten(QUANTISERS[name], x, dynamic=dynamic)
    assert (result.fused["quantise"], result.reasons, casts_left(result)) == (1, [], 0)
    assert_same_bits(result.output, QUANTISERS[name](x))


@pytest.mark.parametrize("shape", [(), (1,), (WIDTH,), (BATCH, TOKENS, 1)], ids=str)
def test_a_stored_scale(shape):
    x, scale = rows(), torch.rand(shape) / 64 + 0.002
    result = rewritten(with_a_stored_scale, x, scale)
    assert (result.fused, result.leftovers) == ({"quantise": 2}, [])
    assert_same_bits(result.output, with_a_stored_scale(x, scale))


@pytest.mark.parametrize("function", LOOK_ALIKES)
def test_another_scale_is_left_alone_with_a_row(function):
    x = rows(width=32 * 32)
    result = rewritten(function, x)
    assert ([row.kind for row in result.rows], result.launches) == (["quantise"], [])
    assert_same_bits(result.output, function(x))


def modulation():
    return rows(tokens=1), rows(tokens=1)


PRODUCERS = {
    "adaln": (sp.adaln, lambda: (rows(), *modulation())),
    "rms": (sp.rms, lambda: (rows(), rows()[0, 0].clone())),
    "residual rms": (lambda x, y: F.rms_norm(x + y, (WIDTH,)), lambda: (rows(), rows())),
    "layer norm": (lambda x: F.layer_norm(x, (WIDTH,)), lambda: (rows(),)),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), lambda: (rows(),)),
    "gelu": (F.gelu, lambda: (rows(),)),
    "silu by hand": (lambda x: x * x.sigmoid(), lambda: (rows(),)),
    "swiglu": (lambda x, y: F.silu(x) * y, lambda: (rows(), rows())),
    "packed geglu": (
        lambda x: x[..., :WIDTH] * F.gelu(x[..., WIDTH:]),
        lambda: (rows(2 * WIDTH),),
    ),
    "joined": (
        lambda x, y: torch.cat([x, F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]], -1),
        lambda: (rows(128), rows(2 * WIDTH)),
    ),
    "int32": (
        lambda y, row, column, bias: F.silu((y * row).bfloat16() * column + bias),
        lambda: ((rows() * 1000).int(), rows(1).float() / 1000, *modulation()),
    ),
}


def dequantised(codes, scales):
    groups = codes.float().unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2)


def producer_cases():
    for producer in PRODUCERS:
        for name in ("fp8_row", "fp8_groups", "int8", "fp8_tensor"):
            for dynamic in (False, True):
                is_quick = not dynamic and (name == "fp8_row" or producer in ("adaln", "swiglu"))
                yield pytest.param(
                    producer, name, dynamic, marks=() if is_quick else pytest.mark.slow
                )


@pytest.mark.parametrize(("producer", "name", "dynamic"), list(producer_cases()))
def test_it_goes_into_its_producer(producer, name, dynamic):
    (produce, draw), quantise = PRODUCERS[producer], QUANTISERS[name]
    args = draw()
    result = rewritten(lambda *args: tuple(quantise(produce(*args))), *args, dynamic=dynamic)
    assert (result.reasons, casts_left(result)) == ([], 0)
    if name == "fp8_tensor":
        assert (len(result.launches), result.leftovers.count("amax")) == (2, 1)
    else:
        (form,) = forms(result)
        assert ([each.kind for each in form.outputs], result.leftovers) == (["codes", "scale"], [])
    exact = produce(*(x.double() for x in args))
    got, eager = (dequantised(*each) for each in (result.output, quantise(produce(*args))))
    assert relative_error(got, exact) <= 1.1 * relative_error(eager, exact)


@pytest.mark.parametrize("producer", ["adaln", "swiglu"])
def test_a_value_that_something_else_reads_is_stored_and_has_its_own_codes(producer):
    produce, draw = PRODUCERS[producer]

    def function(*args):
        value = produce(*args)
        return value, *quantised.fp8(value), *quantised.int8(value)

    result = rewritten(function, *draw())
    value, *rest = result.output
    assert (len(result.launches), result.leftovers) == (2, [])
    assert_same_bits(rest, [*quantised.fp8(value), *quantised.int8(value)])


def test_layers_that_read_one_tensor_share_its_codes_unless_those_leave_the_graph():
    def function(x, weight):
        layers = [quantised.int8(x) for _ in range(3)]
        products = [torch._int_mm(codes.flatten(0, 1), weight) for codes, _ in layers]
        scaled = [y * scale.flatten(0, 1) for y, (_, scale) in zip(products, layers, strict=True)]
        return *scaled, quantised.fp8(x).codes, quantised.fp8(x).codes

    args = rows(), torch.randint(-9, 9, (WIDTH, 8), dtype=torch.int8)
    result = rewritten(function, *args)
    assert (result.fused, len(result.launches)) == ({"quantise": 5}, 3)
    assert_same_bits(result.output, function(*args))


def test_the_flag_leaves_the_norm_as_it_was():
    with fx_fusion.config.patch(quantise=False):
        result = rewritten(quantised.adaln, rows(), *modulation())
    assert (result.fused, casts_left(result)) == ({"modulate": 1}, 1)
    assert result.reasons == ["fx_fusion.config.quantise is off"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: quantised.fp8(x.relu()), "before it"),
        (lambda x: quantised.fp8(x.relu().square().mT), "transposes"),
        (lambda x: dequantised(*quantised.fp8(x)), "after it"),
    ],
)
def test_where_inductor_needs_no_pass_for_it(function, reason):
    (row,) = rewritten(function, rows()).rows
    assert reason in row.reason


def test_a_token_count_is_not_pinned_for_scales_without_a_last_dimension():
    quantise = QUANTISERS["all_in_the_activations_dtype"]
    result = rewritten(quantise, rows(), dynamic=True)
    values = [node.meta["val"] for node in result.after.find_nodes(op="placeholder")]
    (x,) = (each for each in values if torch.is_tensor(each) and each.dim())
    assert [size.node.expr.is_number for size in x.shape] == [False, False, True]


def test_the_modulus_of_a_complex_number_is_no_peak():
    def function(x, pairs):
        modulus = torch.view_as_complex(pairs).abs()
        return quantised.fp8(x * modulus), (x / modulus[..., :1]).to(torch.float8_e4m3fn)

    args = rows(dtype=torch.float32), torch.randn(BATCH, TOKENS, WIDTH, 2)
    assert_same_bits(rewritten(function, *args).output, function(*args))
