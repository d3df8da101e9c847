"""MXFP8, MXFP4 and NVFP4, from the graph to the kernel: the bytes are eager's."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from host_rig import Rig
from launches import launches_of
from rewritten import rewritten

pytest.importorskip("torchao")
from block_scales import QUANTISERS
from torchao.prototype.mx_formats import nvfp4_tensor

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
ON_THE_HOST = (
    "mxfp8",
    "mxfp8 floor",
    "mxfp4",
    "nvfp4",
    "nvfp4 static",
    "cast_to_e8m0",
    "by_comparisons",
)


def mostly_slow(names):
    return [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in ("mxfp8", "nvfp4"))) for x in names
    ]


def every_value():
    """Each bfloat16 leads a block of smaller ones. Then come blocks of neighbours, and of zeros."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    led = values[:, None] * torch.rand(2**16, 32, generator=torch.Generator().manual_seed(0))
    led[:, 5] = values
    return torch.cat([led.bfloat16().flatten(), values, values[:4096] * 0]).view(-1, 4096)


def few_values():
    """Each exponent leads a block, and the other 65,536 values follow in blocks of neighbours."""
    values = every_value()
    return torch.cat([values[:512].view(-1, 32)[::64].reshape(-1, 4096), values[512:]])


def unfilled(*shape):
    """Sizes that fill no tile, with an infinity and a NaN among ordinary values."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[..., 0, 33], x[..., -1, 70] = torch.inf, torch.nan
    return x


def finite(x):
    return x.nan_to_num(0, 0, 0).clamp(-1e3, 1e3)


def inputs(large):
    """A scale for the whole tensor is NaN unless all of it is finite."""
    return large, finite(large), unfilled(150, 96), finite(unfilled(1, 160))


def assert_same_bytes(got, want, *, nans_alike=False):
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        wrong = mine.view(torch.uint8) != theirs.view(torch.uint8)
        if nans_alike and mine.is_floating_point():
            wrong = wrong.view(*mine.shape, -1).any(-1) & ~(
                mine.float().isnan() & theirs.float().isnan()
            )
        assert wrong.sum() == 0


def eagerly(function, *args):
    """In some modes, torchao leaves out a clamp when it is traced."""
    with mock.patch("torch._dynamo.is_compiling", lambda: True):
        return function(*args)


def fused(function, *args, **options):
    result = rewritten(function, *args, **options)
    assert result.fused["quantise"] >= 1 and not result.reasons
    assert set(result.leftovers) <= {"amax", "full", "cumsum"}
    return result


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", mostly_slow(QUANTISERS))
def test_bytes_are_eagers(name, device):
    """The sign of a NaN on the CPU follows the length of a vector loop."""
    for x in inputs(every_value() if device == "cuda" else few_values()):
        got = fused(QUANTISERS[name], x := x.to(device)).output
        assert_same_bytes(got, eagerly(QUANTISERS[name], x), nans_alike=device == "cpu")


@contextlib.contextmanager
def with_the_nans_of_a_gpu():
    """Its arithmetic makes only one, and the code of a NaN in e2m1 follows the bits."""
    from torchao.prototype.mx_formats import mx_tensor

    stock, nan = nvfp4_tensor.f32_to_f4_unpacked, torch.tensor(2**31 - 1).int().view(torch.float32)
    encode = {"f32_to_f4_unpacked": lambda x: stock(torch.where(x.isnan(), nan, x))}
    with mock.patch.multiple(nvfp4_tensor, **encode), mock.patch.multiple(mx_tensor, **encode):
        yield


def on_the_rig(folder, cases):
    """The results of each function's rewritten graph, by the kernels' own source."""
    graphs = [fused(function, *args).after.owning_module for function, args in cases]

    def run_all():
        return [graph(*args) for graph, (_, args) in zip(graphs, cases, strict=True)]

    with Rig(folder, launches_of(run_all)).running():
        return run_all()


@pytest.mark.torch_independent
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_the_kernels_source(tmp_path, name):
    cases = [(QUANTISERS[name], [x]) for x in inputs(few_values())]
    for got, (function, args) in zip(on_the_rig(tmp_path, cases), cases, strict=True):
        with with_the_nans_of_a_gpu():
            assert_same_bytes(got, eagerly(function, *args), nans_alike=True)


def modulated(x, table):
    return F.layer_norm(x, x.shape[-1:]) * (1 + table[:, :1]) + table[:, 1:2]


PRODUCERS = {
    "adaln": modulated,
    "joined tokens": lambda x, table: torch.cat([modulated(x, table), modulated(table, x)], 1),
    "gelu": lambda x, table: F.gelu(x, approximate="tanh"),
    "swiglu beside": lambda x, table: torch.cat([x[..., :64], F.silu(x) * x], -1),
}


def with_its_value(producer, name):
    return lambda x, table: (y := PRODUCERS[producer](x, table), *QUANTISERS[name](y.flatten(0, 1)))


def operands(device="cpu", tokens=70):
    return [torch.randn(2, count, 352, device=device).bfloat16() for count in (tokens, 9)]


def assert_quantises_its_value(results, name):
    value, *rest = results
    assert_same_bytes(rest, QUANTISERS[name](value.flatten(0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "nvfp4 static"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_each_body_has_them_in_its_sink(producer, name, device):
    result = fused(with_its_value(producer, name), *operands(device))
    assert len(result.launches) == 1 + (name == "nvfp4")
    assert_quantises_its_value(result.output, name)


@pytest.mark.slow
@pytest.mark.torch_independent
def test_two_streams_share_their_tiles(tmp_path):
    cases = [(with_its_value("joined tokens", "mxfp4"), operands())]
    assert_quantises_its_value(on_the_rig(tmp_path, cases)[0], "mxfp4")
