"""Every 16-bit number through the division, the casts and the activation functions."""

import contextlib
import itertools
import math

import pytest
import torch
from eager_quantisers import assert_same_bits
from float64_formulas import ACTIVATIONS
from host_rig import Rig
from launches import launches_of
from torch import bfloat16, float16, int8
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2
from torch.nn import functional as F

from fx_fusion._forms import codec
from fx_fusion._forms.sink import SATURATING_DTYPES, Codes, Sink, range_of
from fx_fusion._fusions.activation.form import Activation, Columns

PLACES = [
    "reference",
    pytest.param("host", marks=pytest.mark.torch_independent),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
IN_FLOAT32 = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))),
    "silu": F.silu,
}
# The last three lie beside the ends of the quick division's range.
AWKWARD_SCALES = [1.0, 2 - 2**-23, 0.0, -3.0, 1e-40, 3e38, math.inf, math.nan, 8e-19, 9e-19, 1e18]
CODES = [(dtype, clamped) for dtype in (e4m3, e5m2, int8) for clamped in (True, False)]


def every(dtype, device="cpu"):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(16, 4096)


def encode(x, scales, dtype, clamped):
    low, high = range_of(dtype) if clamped else (None, None)
    options = {"to_integer": dtype == int8 and clamped, "saturate": dtype in SATURATING_DTYPES}
    sink = Sink(Codes(dtype, given=scales, low=low, high=high, **options))
    form = Activation((Columns(x.expand(len(scales), *x.shape)),), x.dtype, sink)
    return torch.ops.fx_fusion.activation(*codec.arguments(form))[0]


def activate(x, function):
    form = Activation((Columns(x, function),), x.dtype)
    return torch.ops.fx_fusion.activation(*codec.arguments(form))[0]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    def calls():
        for codes in CODES:
            encode(every(bfloat16), torch.ones(2, 1, 1), *codes)
        for function in IN_FLOAT32:
            activate(every(bfloat16), function)
            activate(every(float16), function)

    return Rig(tmp_path_factory.mktemp("rig"), launches_of(calls))


@pytest.fixture(params=PLACES)
def device(request):
    on_host = request.param == "host"
    with request.getfixturevalue("rig").running() if on_host else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def scales_for(device):
    """Scales of 8 bits make exact ties, which a product with the reciprocal misses."""
    if device == "cpu":
        scales = torch.tensor([*AWKWARD_SCALES, 3 / 128, 7 / 64, 237 / 8192, 0.0123, 1 / 3])
    else:
        short = torch.arange(128, 256) / 4096
        drawn = torch.randn(2048).mul(8).exp()
        scales = torch.cat([torch.tensor(AWKWARD_SCALES), short, short.nextafter(short * 2), drawn])
    return scales.to(device).view(-1, 1, 1).split(256)


@pytest.mark.parametrize(("dtype", "clamped"), CODES)
def test_codes_are_those_of_eager(device, dtype, clamped):
    for source in (bfloat16, float16) if device == "cuda" else (bfloat16,):
        x = every(source, device)
        for scales in scales_for(device):
            want = x.float() / scales
            if clamped:
                want = (want.round() if dtype == int8 else want).clamp(*range_of(dtype))
            if dtype == int8 and device == "cpu":  # undefined there; a GPU saturates to int32 first
                want = want.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
            assert_same_bits(encode(x, scales, dtype, clamped), want.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "saturate", "values", "codes"),
    [
        (e4m3, True, [449, 465, math.inf, -1e9], [448, 448, 448, -448]),
        (e4m3, False, [449, 464, 465, math.inf], [448, 448, math.nan, math.nan]),
        (e5m2, False, [61439, 61440, -1e9], [57344, math.inf, -math.inf]),
        (int8, True, [0.5, -0.5, 2.5, -2.5, 127.5, -128.6], [0, 0, 2, -2, 127, -128]),
        (int8, False, [127.5, -128.6, math.nan], [-128, 127, 0]),
    ],
)
def test_the_ends_of_each_range(dtype, saturate, values, codes):
    """Whichever way this torch's own cast goes."""

    def check(device):
        x, one = torch.tensor([values], device=device), torch.ones((), device=device)
        sink = Sink(Codes(dtype, given=one, to_integer=dtype == int8, saturate=saturate))
        arguments = codec.arguments(Activation((Columns(x),), x.dtype, sink))
        (got,) = torch.ops.fx_fusion.activation(*arguments)
        assert_same_bits(got.float(), torch.tensor([codes], dtype=torch.float32))

    check("cpu")
    if torch.cuda.is_available():
        check("cuda")


@pytest.mark.parametrize("dtype", [bfloat16, float16])
@pytest.mark.parametrize("function", IN_FLOAT32)
def test_a_function_is_as_accurate_as_in_float32(device, function, dtype):
    """In each band on its own, so that the small values of the negative tail count."""
    x = every(dtype, device)
    got, theirs = activate(x, function).double(), IN_FLOAT32[function](x.float()).to(dtype).double()
    x = x.double()
    want = ACTIVATIONS[function](x)
    edges = [-6e4, -20, *range(-8, 9), 6e4]
    for low, high in itertools.pairwise(edges):
        band = (low <= x) & (x < high)
        assert (got - want)[band].norm() <= 1.1 * (theirs - want)[band].norm(), (low, high)
    huge = ~(x.abs() < 6e4)
    torch.testing.assert_close(got[huge], want[huge], rtol=0, atol=0, equal_nan=True)
