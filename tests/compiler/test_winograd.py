"""Which convolutions go by Winograd, and how accurate they are then."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, everywhere, ops_called, relative_error, run_compiled
from torch import nn

import fx_fusion
from fx_fusion._fusions import timing
from fx_fusion._fusions.winograd import fusion, op, slabs, steps
from fx_fusion._torch import inductor

WIDE = 192  # in three dimensions


class Layer(nn.Module):
    """A norm and a convolution, behind one that gives the norm channels-last pixels."""

    def __init__(self, channels=WIDE, dims=3, **options):
        super().__init__()
        conv = nn.Conv2d if dims == 2 else nn.Conv3d
        self.first = conv(8, channels, 1, bias=False)
        self.gain = nn.Parameter(torch.ones(channels, *[1] * dims))
        self.wide = conv(channels, channels, **{"kernel_size": 3, "padding": 1} | options)

    def forward(self, x):
        return self.wide(F.silu(F.normalize(self.first(x), dim=1) * self.gain))


class Decoder(nn.Module):
    """In two dimensions, the room for the planes comes from a larger layer."""

    def __init__(self):
        super().__init__()
        self.layer, self.last = Layer(512, dims=2), nn.Conv2d(512, 8, 1)

    def forward(self, x):
        return self.last(F.pad(self.layer(x), (0, 100, 0, 100), value=1.0))


@pytest.fixture
def pays(monkeypatch):
    """These layers are too small for a card to gain by it, or to leave room for the filters."""
    monkeypatch.setattr(fusion, "card_of", lambda device: "any")
    monkeypatch.setattr(fusion, "_times", lambda *_: [2.0, 1.0])
    monkeypatch.setattr(slabs, "lines_in", lambda *_: 3)


@pytest.fixture
def matmul_flags():
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def clip(device="cpu", dtype=torch.bfloat16, shape=(1, 8, 3, 9, 10)):
    return torch.randn(shape, device=device, dtype=dtype)


def reasons(net, x):
    with torch.no_grad():
        rows = fx_fusion.explain(net.to(x.dtype), x).sites
    return [row.reason for row in rows if row.kind == "conv_winograd"]


@pytest.mark.usefixtures("pays")
@pytest.mark.parametrize(
    ("options", "dtype", "reason"),
    [
        ({}, torch.float16, "float16"),
        ({}, torch.float32, "float32"),
        ({"stride": (2, 1, 1)}, torch.bfloat16, "strided"),
        ({"padding": (1, 3, 1)}, torch.bfloat16, "padding"),
        ({"channels": WIDE + 2}, torch.bfloat16, "multiple of 4"),
        ({"dilation": (1, 2, 1)}, torch.bfloat16, "dilated"),
    ],
)
def test_what_is_declined(options, dtype, reason):
    (given,) = reasons(Layer(**options), clip(dtype=dtype))
    assert reason in given


@pytest.mark.usefixtures("pays")
@pytest.mark.parametrize("options", [{"channels": 128}, {"kernel_size": (3, 5, 3)}, {"groups": 2}])
def test_what_is_no_site(options):
    assert reasons(Layer(**options), clip()) == []


@pytest.mark.usefixtures("pays")
@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_that_reads_no_norm_goes_along(device):
    plain = nn.Conv3d(WIDE, WIDE, 3, padding=1)
    net, x = nn.Sequential(Layer(), plain).to(device, torch.bfloat16), clip(device)
    compiled = run_compiled(net, x)
    assert compiled.ops.count("winograd") == 2
    assert relative_error(compiled.output, net(x)) < 1e-2


@pytest.mark.usefixtures("pays")
def test_a_layer_on_exact_pixels_is_no_site():
    net = nn.Sequential(nn.Conv3d(WIDE, WIDE, 3, padding=1), nn.Conv3d(WIDE, 8, 1), Layer())
    assert reasons(net, clip(shape=(1, WIDE, 3, 4, 5))) == [None]


def test_it_takes_no_more_memory_than_inductor():
    picture = clip(shape=(1, 8, 9, 10))
    assert "more memory" in reasons(Layer(512, dims=2), picture)[0]
    assert "only timing" in reasons(Decoder(), picture)[0]


@pytest.mark.usefixtures("pays")
def test_timing_and_the_flag_decide(monkeypatch, matmul_flags):
    assert reasons(Layer(), clip()) == [None]
    with fx_fusion.config.patch(conv_winograd=False):
        assert reasons(Layer(), clip()) == ["fx_fusion.config.conv_winograd is off"]
    for took in [(1.0, 0.99), (0.1, 0.05)]:  # the second would wait for the host
        monkeypatch.setattr(fusion, "_times", lambda *_, took=took: took)
        assert "gains too little" in reasons(Layer(), clip())[0]
    matmul_flags.allow_fp16_accumulation = True
    assert "allow_fp16_accumulation" in reasons(Layer(), clip())[0]


@pytest.mark.usefixtures("pays")
@pytest.mark.parametrize("device", DEVICES)
def test_a_new_resolution_compiles_nothing(device):
    net = Layer().to(device, torch.bfloat16)
    compiled = torch.compile(net, backend="fx_fusion", dynamic=True)
    for at, area in enumerate([(3, 9, 10), (8, 5, 7), (2, 33, 3)]):
        x = clip(device, shape=(2, 8, *area))
        with everywhere(), torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=at > 0):
            got, want = compiled(x), net(x)
            assert ops_called(compiled, x) == ["conv_window", "winograd"]
        assert got.stride() == want.stride()
        assert relative_error(got, want) < 1e-2


LOUD, POWERS = torch.tensor([1000.0] + [1.0] * (WIDE - 1)), torch.logspace(-6, 4, WIDE)
SIZES = [1e-6, 1.0, 1e4]


@pytest.mark.gpu
@pytest.mark.usefixtures("pays")
def test_the_error_is_inductors_for_any_range():
    net, x = Layer(bias=False).to("cuda", torch.bfloat16), clip("cuda", shape=(2, 8, 4, 31, 33))
    weight = net.wide.weight.detach().clone()
    ours, stock = torch.compile(net, backend="fx_fusion"), torch.compile(net)
    pairs = [(gain, weights) for gain in SIZES for weights in SIZES]
    for gain, weights in [*pairs, (LOUD, 1), (1, LOUD), (LOUD, 1 / LOUD), (POWERS, 1 / POWERS)]:
        with torch.no_grad():
            net.gain.copy_(torch.as_tensor(gain).view(-1, 1, 1, 1))
            net.wide.weight.copy_(weight * torch.as_tensor(weights).view(-1, 1, 1, 1).cuda())
            exact = copy.deepcopy(net).double()(x.double())
            assert "winograd" in ops_called(ours, x)
            assert relative_error(ours(x), exact) <= 1.1 * relative_error(stock(x), exact)


@pytest.mark.gpu
@pytest.mark.usefixtures("pays")
@pytest.mark.parametrize("group", [1, WIDE // 2])
def test_each_filter_is_accurate_beside_louder_ones(group):
    net, x = Layer(bias=False).to("cuda", torch.bfloat16), clip("cuda", shape=(1, 8, 4, 31, 33))
    groups = torch.arange(WIDE, device="cuda").view(-1, 1, 1, 1) // group
    with torch.no_grad():
        net.wide.weight.mul_(groups == groups[:, None])
        net.gain.copy_(POWERS.view_as(net.gain))
        exact = copy.deepcopy(net).double()(x.double())
        ours, stock = run_compiled(net, x), torch.compile(net)(x)
    assert "winograd" in ours.ops
    errors = [(y - exact).square().sum((0, 2, 3, 4)).sqrt() for y in (ours.output, stock)]
    assert (errors[0] <= 1.1 * errors[1]).all()


@pytest.mark.gpu
def test_only_a_filter_that_skips_a_channel_may_be_convolved_directly():
    weight = clip("cuda", shape=(8, 3, 3, 3, WIDE)) * POWERS.to("cuda", torch.bfloat16)
    weight[..., 0], weight[1], weight[2, ..., 5] = 0, 0, 0
    weight[3] *= 1e6
    floors = op._transformed(weight, slabs.rule_for([3] * 5, [2] * 5)).floors
    assert floors.nonzero().tolist() == [[2]]


@pytest.mark.gpu
def test_the_real_timing_and_cuda_graphs(monkeypatch):
    """On a card that other tests are using, the verdict itself could go either way."""
    took, timed = [], fusion._times
    monkeypatch.setattr(fusion, "_times", lambda *case: took.extend(timed(*case)) or (2, 1))
    net = Layer(768, padding=(0, 1, 1)).to("cuda", torch.bfloat16)
    x = clip("cuda", shape=(1, 8, 6, 176, 200))
    compiled = run_compiled(net, x)
    assert compiled.ops == ["conv_window", "winograd"] and min(took) > 1
    replayed = torch.compile(net, backend="fx_fusion", mode="reduce-overhead")
    with torch.no_grad():
        assert all(torch.equal(replayed(x), compiled.output) for _ in range(4))
        assert relative_error(compiled.output, net(x)) < 1e-2


@pytest.mark.gpu
def test_a_slow_host_is_not_timed():
    x = torch.zeros(8, device="cuda")

    def slowly():
        x.add_(1)
        time.sleep(3e-4)
        x.add_(1)

    assert inductor.time_on_gpu(timing.queued_ahead(slowly)) < 0.1


def scratch_of(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_slabs_keep_to_their_room():
    x, weight = (clip("cuda", shape=each) for each in [(1, 256, 6, 90, 100), (256, 256, 3, 3, 3)])
    x = x.contiguous(memory_format=torch.channels_last_3d)
    small, room = weight[0, 0].half(), 2.0
    workspace = scratch_of(lambda: torch.bmm(small, small))  # from torch 2.16, for each call
    more = scratch_of(lambda: op.winograd(x, weight, [0, 1, 1], room)) - workspace
    assert x.nbytes < more <= room * x.nbytes + 2**22  # the allocator rounds up


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["fp16 accumulation", "a refused kernel", "no room"])
def test_the_direct_convolution_stands_in(obstacle, monkeypatch, matmul_flags):
    x, weight = (clip("cuda", shape=each) for each in [(2, 64, 9, 10), (64, 64, 3, 3)])
    want, room = op.direct(x, weight, [1, 1]), 100
    assert not torch.equal(op.winograd(x, weight, [1, 1], room), want)
    if obstacle == "a refused kernel":
        monkeypatch.setattr(steps.Step, "submit", lambda *_, **__: False)
    elif obstacle == "no room":
        room = 1
    else:
        matmul_flags.allow_fp16_accumulation = True
    assert torch.equal(op.winograd(x, weight, [1, 1], room), want)


@pytest.mark.parametrize(
    ("shapes", "padding", "message"),
    [
        ([(8, 5, 5), (8, 8, 3)], [1], "x: expected 4 or 5 dimensions"),
        ([(1, 8, 5, 5), (8, 4, 3, 3)], [1, 1], "weight: expected filters of 3×3"),
        ([(1, 8, 5, 5), (8, 8, 3, 3)], [1, -1], "padding: expected fewer pixels"),
        (
            [(1, 6, 5, 5), (8, 6, 3, 3)],
            [1, 1],
            "weight: expected filters and channels in multiples",
        ),
        ([(1, 4100, 3, 3), (4, 4100, 3, 3)], [1, 1], "x: expected at most 4096 channels"),
        ([(1, 8, 2, 5), (8, 8, 3, 3)], [0, 0], "x: expected pixels that fill a filter"),
    ],
)
def test_bad_input(shapes, padding, message):
    with pytest.raises(ValueError, match=message):
        op.winograd(*(clip(shape=each) for each in shapes), padding, 0)
