"""A bad argument gets an error that names it, before anything is written."""

import pytest
import torch
from torch import bfloat16, complex64, float32, float64, int32
from workspace import Workspace

from fx_fusion import ops

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Each entry: the start of the message, and what to change in a good call `a`, given `new`.
NORM_ROPE = [
    ("q: expected a tensor", lambda a, new: {"q": 1.0}),
    ("q: expected at least one stream", lambda a, new: {"q": []}),
    ("q: expected 4 dimensions", lambda a, new: {"q": new(2, 5, 48)}),
    ("q: expected dtype", lambda a, new: {"q": new(2, 5, 3, 16, dtype=float64)}),
    ("k: expected dtype", lambda a, new: {"k": new(2, 5, 3, 16, dtype=int32)}),
    ("q: expected elements that do not", lambda a, new: {"q": a["q"][:1].expand(2, -1, -1, -1)}),
    ("q: expected memory of its own.* k$", lambda a, new: {"k": a["q"]}),
    ("q: expected memory of its own.* k$", lambda a, new: {"k": a["q"][:, :, 2:]}),
    ("k: expected memory.* q_weight$", lambda a, new: {"q_weight": a["k"][1, 4, 0]}),
    ("q: expected memory.* q_cos$", lambda a, new: {"rope": (a["q"][0, :, 0], a["rope"][1])}),
    ("q_1: expected dtype", lambda a, new: {"q": [a["q"][:, :2], new(2, 3, 3, 16, dtype=float32)]}),
    ("q_1: expected the batch and heads", lambda a, new: {"q": [a["q"][:, :2], new(2, 3, 2, 16)]}),
    ("q: expected 1 to", lambda a, new: {"q": new(1, 1, 1, 40000), "rope": None, "q_weight": None}),
    ("q_weight: expected shape", lambda a, new: {"q_weight": new(15)}),
    ("q_weight: expected dtype", lambda a, new: {"q_weight": new(16, dtype=int32)}),
    ("q_weight: expected 1, one a stream", lambda a, new: {"q_weight": [new(16), new(16)]}),
    ("q_weight: expected None when", lambda a, new: {"norm": None}),
    ("q_weight: expected no gradient", lambda a, new: {"q_weight": new(16).requires_grad_()}),
    ("q_weight: expected device", lambda a, new: {"q_weight": new(16).to("meta")}),
    ("k_weight: expected None without k", lambda a, new: {"k": None, "k_weight": new(16)}),
    ("cos: expected 5 tokens", lambda a, new: {"rope": (new(4, 16), new(5, 16))}),
    ("sin: expected 8 or 16 columns", lambda a, new: {"rope": (new(5, 16), new(5, 12))}),
    ("cos: expected 2 to 4 dimensions", lambda a, new: {"rope": (new(16), new(16))}),
    ("q_cos: expected a shape that", lambda a, new: {"rope": (new(3, 5, 16), new(5, 16))}),
    ("k_sin: expected a shape that", lambda a, new: {"rope": (new(5, 16), new(2, 5, 3, 16))}),
    ("q_sin: expected dtype", lambda a, new: {"rope": (new(5, 8), new(5, 8, dtype=complex64))}),
    (r"rope: expected \(cos, sin\)", lambda a, new: {"rope": new(5, 8)}),
    (r"rope: expected \(cos, sin\)", lambda a, new: {"rope": (new(5, 8),)}),
    ("rope: expected 8 columns", lambda a, new: {"rope": new(5, 16, dtype=complex64)}),
    ("rope: expected a table", lambda a, new: {"rope": None, "norm": None}),
    ("rotary_dim: expected an even", lambda a, new: {"rotary_dim": 7}),
    ("rotary_dim: expected an even", lambda a, new: {"rotary_dim": 32}),
    ("boundary: expected 0 to 5", lambda a, new: {"boundary": 6}),
    ("norm: expected one of", lambda a, new: {"norm": "layer"}),
    ("layout: expected", lambda a, new: {"layout": "sbhd"}),
    ("eps: expected a float", lambda a, new: {"eps": "small"}),
    ("eps: expected a number that", lambda a, new: {"eps": -1.0}),
    ("eps: expected a number that", lambda a, new: {"eps": float("nan")}),
]

PACKED = [
    ("qkv: expected a tensor", lambda a, new: {"qkv": None}),
    (r"qkv: expected \[batch", lambda a, new: {"qkv": new(2, 5, 81)}),
    (r"qkv: expected \[batch", lambda a, new: {"qkv": new(2, 5, 5, 16)}),
    ("q_heads: expected a positive", lambda a, new: {"q_heads": 0}),
    ("k_heads: expected a positive", lambda a, new: {"k_heads": -1}),
]

ADALN = [
    ("x: expected a tensor", lambda a, new: {"x": None}),
    ("x: expected dtype", lambda a, new: {"x": new(2, 5, 16, dtype=float64)}),
    ("x: expected 2 to 4 dimensions", lambda a, new: {"x": new(1, 1, 2, 5, 16)}),
    ("x: expected 2 to 4 dimensions", lambda a, new: {"x": new(16)}),
    ("x: expected 1 to", lambda a, new: {"x": new(2, 5, 0)}),
    ("x: expected 1 to", lambda a, new: {"x": new(1, 40000)}),
    ("x: expected dtype torch.float32", lambda a, new: {"residual": new(16, dtype=float32)}),
    ("x: expected elements that do not", lambda a, new: {"x": a["x"][:, :1].expand(2, 5, 16)}),
    ("x: expected memory of its own.* residual$", lambda a, new: {"residual": a["x"]}),
    ("x: expected memory of its own.* scale$", lambda a, new: {"scale": a["x"][:, 4:]}),
    ("scale: expected a shape that", lambda a, new: {"scale": new(2, 16)}),
    ("scale: expected a shape that", lambda a, new: {"scale": new(1, 2, 5, 16)}),
    ("scale: expected at least one", lambda a, new: {"scale": []}),
    ("scale: expected a tensor", lambda a, new: {"scale": 2.0}),
    ("shift_1: expected dtype", lambda a, new: {"shift": (new(16), new(16, dtype=int32))}),
    ("gate: expected a shape that", lambda a, new: {"gate": new(2, 1, 15)}),
    ("bias: expected device", lambda a, new: {"bias": new(16).to("meta")}),
    ("weight: expected no gradient", lambda a, new: {"weight": new(16).requires_grad_()}),
    ("residual: expected a shape that", lambda a, new: {"residual": new(2, 6, 16)}),
    ("residual: expected dtype", lambda a, new: {"residual": new(2, 5, 16, dtype=float64)}),
    ("residual: expected a tensor", lambda a, new: {"residual": None}),
    ("sandwich_weight: expected sandwich", lambda a, new: {"sandwich_weight": new(16)}),
    (r"second: expected \(scale, shift\)", lambda a, new: {"second": new(2, 16)}),
    ("second_shift: expected a shape", lambda a, new: {"second": (None, new(3))}),
    ("dtype: expected dtype", lambda a, new: {"dtype": float64}),
    ("norm: expected", lambda a, new: {"norm": "l2"}),
    ("clamp: expected a number that", lambda a, new: {"clamp": -1.0}),
    ("quantise: expected dtype", lambda a, new: {"quantise": True}),
    (
        "x: expected a residual sum or an unquantised result",
        lambda a, new: {"quantise": torch.int8, "residual": None, "gate": None},
    ),
]

QUANTISE = [
    ("x: expected a tensor", lambda a, new: {"x": None}),
    ("x: expected dtype", lambda a, new: {"x": new(2, 5, 16, dtype=int32)}),
    ("x: expected 2 to 4 dimensions", lambda a, new: {"x": new(16), "gate": None}),
    ("x: expected 1 to", lambda a, new: {"x": new(1, 40000), "gate": None}),
    ("dtype: expected dtype", lambda a, new: {"dtype": torch.uint8}),
    ("activation: expected one of", lambda a, new: {"activation": "relu"}),
    ("gate: expected a shape that", lambda a, new: {"gate": new(2, 5, 8)}),
    ("gate: expected dtype", lambda a, new: {"gate": new(16, dtype=int32)}),
    ("gate: expected no gradient", lambda a, new: {"gate": new(16).requires_grad_()}),
    ("group: expected one of", lambda a, new: {"group": 12}),
    ("group: expected an int", lambda a, new: {"group": 8.0}),
    ("group: expected a divisor of the 16", lambda a, new: {"group": 32}),
    ("group: expected None with a given", lambda a, new: {"group": 8, "scale": new(1)}),
    ("scale: expected a tensor", lambda a, new: {"scale": 0.1}),
    ("scale: expected a shape that", lambda a, new: {"scale": new(5)}),
    ("scale: expected device", lambda a, new: {"scale": new(1).to("meta")}),
]


def good_arguments(function, new):
    if function is ops.norm_rope_:
        rope = new(5, 16), new(5, 16)
        return {"q": new(2, 5, 3, 16), "k": new(2, 5, 1, 16), "rope": rope, "q_weight": new(16)}
    if function is ops.quantise:
        return {"x": new(2, 5, 16), "gate": new(2, 5, 16)}
    if function is ops.packed_norm_rope_:
        return {"qkv": new(2, 5, 80), "q_heads": 3, "k_heads": 1}
    return {"x": new(2, 5, 16), "scale": new(2, 1, 16), "residual": new(2, 5, 16), "gate": new(16)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("function", "message", "change"),
    [
        pytest.param(function, *error, id=f"{function.__name__}-{error[0]}")
        for function, errors in (
            (ops.norm_rope_, NORM_ROPE),
            (ops.packed_norm_rope_, PACKED),
            (ops.adaln_, ADALN),
            (ops.quantise, QUANTISE),
        )
        for error in errors
    ],
)
def test_bad_argument(device, function, message, change):
    space = Workspace(device)

    def new(*shape, dtype=bfloat16):
        return space.random(shape, dtype)

    arguments = good_arguments(function, new)
    function(**arguments)  # so that a cached plan has its chance to skip the checks
    arguments |= change(arguments, new)
    space.remember()
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        function(**arguments)
    space.assert_untouched()


def test_overlap_is_checked_anew_for_each_address():
    buffer = torch.randn(1, 4, 6, 16)
    q = buffer[:, :, :2]
    ops.norm_rope_(q, buffer[:, :, 2:4])
    with pytest.raises(ValueError, match="overlaps k"):
        ops.norm_rope_(q, buffer[:, :, 1:3])


def test_inputs_may_overlap_out_of_place():
    x = torch.randn(1, 4, 2, 16)
    q, k = ops.norm_rope(x, x)
    assert torch.equal(q, k)


def test_autograd_notices_a_write_in_place():
    x, weight = torch.randn(3, 16), torch.randn(16, requires_grad=True)
    loss = (x * weight).sum()
    ops.adaln_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("piece", "run", "message"),
    [
        ("HeadsBackward(g, Gradient(1, float32))", 1, "results: expected at least one, and each"),
        ("HeadsBackward(g, Gradient(0, float32, 0))", 4, "results: expected at least one, and"),
        ("HeadsBackward(g, Gradient(0, float32), g)", 1, "x: expected a tensor for a norm"),
        ("HeadsBackward(g, Gradient(0, int8))", 1, "gradient: expected dtype"),
        ("HeadsBackward(g, Gradient(0, float32), x)", 1, r"x: expected shape \[1, 3, 2, 8\]"),
        ("HeadsBackward(g, Gradient(0, float32))", 0, "run: expected 1 to"),
    ],
)
def test_bad_backward_form(piece, run, message):
    form = f"g, x -> NormRopeBackward(({piece},), {run})"
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        torch.ops.fx_fusion.norm_rope_backward([torch.ones(1, 3, 2, 8)], [torch.ones(8)], form)


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        (torch.ones(2, 8), "float32", r"x: expected \[groups, runs, columns\]"),
        (torch.ones(1, 0, 8), "float32", "x: expected .* with a run or more"),
        (torch.ones(1, 2, 8).half(), "float32", "x: expected dtype"),
        (torch.ones(1, 2, 8), "int8", "dtype: expected dtype"),
    ],
)
def test_bad_runs(x, dtype, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        torch.ops.fx_fusion.sum_runs([x], [], f"x -> SumRuns((Runs(x, {dtype}),))")


@pytest.mark.parametrize(
    ("shapes", "asked", "message"),
    [
        (((8,), (8,)), "0", "g: expected 2 or 3 dimensions"),
        (((2, 8), (3, 8)), "0", r"x: expected shape \[2, 8\]"),
        (((2, 8), (2, 8)), "None, sums=0", "x_gradient: expected its piece's number"),
        (((2, 8), (2, 8)), "0, bfloat16", "g: expected dtype torch.bfloat16"),
    ],
)
def test_a_bad_backward_of_a_gelu(shapes, asked, message):
    gradient, x = map(torch.ones, shapes)
    form = f"g, x -> ActivationBackward((ColumnsBackward(g, Gradient({asked}), x, 'gelu'),))"
    with pytest.raises(ValueError, match=f"^{message}"):
        torch.ops.fx_fusion.activation_backward_([gradient], [x], form)
    assert gradient.eq(1).all()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("x -> NormRope((Joined((Heads(x),), float32),))", "form: expected 2 tensor names"),
        ("x, w -> Heads(x)", "form: expected NormRope"),
        ("x, w -> NormRope((Joined((Heads(w),), float32),))", "inputs: expected the x of each"),
        ("x, w -> NormRope((Joined((Heads(x, Norm('max', 0.0)),), float32),))", "form: expected"),
        (
            "x, w -> NormRope((Joined((Heads(x, Norm('rms', w)),), float32),))",
            "w: expected a shape",
        ),
        ("x, w -> NormRope((Joined((Heads(x),), float16),))", "x: expected dtype torch.float16"),
    ],
)
def test_bad_form(form, message):
    x = torch.randn(1, 2, 3, 8)
    before = x.clone()
    with pytest.raises(ValueError, match=f"^{message}"):
        torch.ops.fx_fusion.norm_rope_([x], [torch.randn(8)], form)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("piece", "sink", "message"),
    [
        ("Columns(x)", "Sink(None)", "sink: expected codes or scales"),
        ("Columns(x)", "Sink(Codes(uint8))", "codes: expected dtype"),
        ("Columns(x)", "Sink(Codes(int8, rounded_to=int8))", "rounded_to: expected dtype"),
        ("Columns(x)", "Sink(Codes(int8, low=1.0, high=nan))", "low: expected a number below"),
        ("Columns(x)", "Sink(Codes(int8, (Operation('round', 2.0),)))", "steps: expected a dtype"),
        ("Columns(x)", "Sink(Codes(int8, (Operation('times'),)))", "steps: expected a number"),
        (
            "Columns(x)",
            "Sink(Codes(int8, (Operation('reciprocal', 1),)))",
            "steps: expected a recip",
        ),
        ("Columns(x)", "Sink(None, (Scale((), float64),))", "scales: expected dtype"),
        ("Columns(x, other_source=Source())", "None", "other_source: expected None"),
        ("Columns(x, source=Source(bias=Coefficient((w,))))", "None", "w: expected a shape"),
    ],
)
def test_bad_activation(piece, sink, message):
    form = f"x, w -> Activation(({piece},), float32, {sink})"
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        torch.ops.fx_fusion.activation([torch.randn(3, 8)], [torch.randn(5)], form)


def test_pieces_side_by_side_need_the_same_rows():
    form = "x, y -> Activation((Columns(x), Columns(y)), float32)"
    with pytest.raises(ValueError, match=r"^y: expected \[3, 8\] but for the channels"):
        torch.ops.fx_fusion.activation([torch.randn(3, 8), torch.randn(2, 8)], [], form)
