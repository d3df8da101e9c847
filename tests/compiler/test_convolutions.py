"""What lies between two convolutions, and what only looks like it."""

import contextlib
import copy
from collections import Counter

import conv_layers as layers
import pytest
import torch
from conv_layers import Net, padded, upsampled
from harness import DEVICES, everywhere, ops_called, relative_error, run_compiled
from torch.utils._pytree import tree_leaves

import fx_fusion
from fx_fusion._fusions.filters import fusion as filters

SAME = {"padding": 1}
WINDOW, MOMENTS = {"conv_window": 1}, {"conv_window": 1, "group_moments": 1}
UNFOLDED, FOLDED = {"conv_upsample": 0}, {"conv_upsample": 1}
# Each has its layers, the second convolution's options, and counts that its report must have.
PICTURES = {
    "zeros": (padded((1, 1, 1, 1)), {}, WINDOW | {"conv_padding": 1}),
    "zeros on one side": (padded((0, 1, 0, 1)), {"stride": 2}, WINDOW | {"conv_padding": 0}),
    "more zeros than its own": (padded((2, 1, 3, 1)), {"dilation": 2, **SAME}, {"conv_padding": 1}),
    "another value": (padded((1, 1, 1, 1), value=0.5), {}, WINDOW | {"conv_padding": 0}),
    "reflected": (padded((1, 2, 2, 1), "reflect"), {}, WINDOW),
    "replicated": (padded((1, 1, 0, 3), "replicate"), {}, WINDOW),
    "circular": (padded((1, 1, 1, 1), "circular"), {}, {"conv_padding": 0}),
    "cropped": (padded((1, -1, -2, 1)), {}, {"conv_padding": 0}),
    "groups of filters": (padded((1, 1, 1, 1)), {"groups": 4}, {"conv_layout": 0}),
    "a very wide border": (padded((0, 1100)), {}, {"conv_window": 0}),
    "padded twice": (layers.padded_twice, {}, {}),
    "nearest": (upsampled(scale_factor=2.0), SAME, FOLDED),
    "nearest, exact": (upsampled(scale_factor=2.0, mode="nearest-exact"), SAME, FOLDED),
    "nearest, unpadded": (upsampled(scale_factor=2.0), {}, FOLDED),
    "nearest, in one dimension": (upsampled(scale_factor=(1.0, 2.0)), SAME, FOLDED),
    "nearest, then dilated": (upsampled(scale_factor=2.0), {"dilation": 2, "padding": 2}, UNFOLDED),
    "by 3": (upsampled(scale_factor=3.0), SAME, UNFOLDED),
    "by 1.5": (upsampled(scale_factor=1.5), SAME, UNFOLDED),
    "bilinear": (upsampled(scale_factor=2.0, mode="bilinear"), SAME, UNFOLDED),
    "residual": (layers.residual, SAME, {"conv_window": 3, "group_moments": 3}),
    "far from zero": (layers.far_from_zero, {}, MOMENTS),
    "a group of zeros": (layers.with_a_group_of_zeros, {}, MOMENTS),
    "by timestep": (layers.by_timestep, {}, MOMENTS),
    "by pixel": (layers.by_pixel, SAME, MOMENTS),
    "LayerNorm": (layers.layer_norm_over_channels, {}, WINDOW),
    "a norm over the width": (layers.norm_over_the_width, {}, {}),
    "viewed behind": (layers.viewed_behind, {}, WINDOW),
    "the window is returned": (layers.window_is_returned, {}, WINDOW),
    "read by storage": (layers.read_by_storage, {}, WINDOW),
}


@pytest.fixture(autouse=True)
def _whatever_the_timing(monkeypatch):
    """These layers are too small for a card to tell. Each later form is taken for far faster."""
    monkeypatch.setattr(filters, "card_of", lambda device: "any")
    monkeypatch.setattr(filters, "times", lambda _, calls: [0.5**at for at in range(len(calls))])


@contextlib.contextmanager
def inferring(may_compile):
    limit = torch._dynamo.config.patch(error_on_recompile=not may_compile)
    with everywhere(), torch.no_grad(), limit:
        yield


def counts(net, *args):
    with torch.no_grad():
        return Counter(row.kind for row in fx_fusion.explain(net, *args).sites if row.fused)


def assert_like_eager(net, args, got):
    """No further from float64 than a few times eager's own rounding, and laid out as eager's."""
    with torch.no_grad():
        want, exact = net(*args), copy.deepcopy(net).double()(*(x.double() for x in args))
    tf32 = 2**-11 if args[0].is_cuda else 0  # which eager may not use where we do
    for ours, eager, right in zip(*map(tree_leaves, (got, want, exact)), strict=True):
        assert relative_error(ours, right) <= 3 * max(relative_error(eager, right), tf32)
        assert ours.is_contiguous() == eager.is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PICTURES)
def test_pictures(name, device):
    between, options, expected = PICTURES[name]
    net, x = Net(between, **options).to(device), torch.randn(2, 4, 9, 10, device=device)
    found = counts(net, x)
    assert {kind: found[kind] for kind in expected} == expected
    assert_like_eager(net, [x], run_compiled(net, x).output)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_clip_in_chunks(dynamic, dtype, device):
    net = Net(layers.causal, dims=3).to(device, dtype)
    compiled, cache = torch.compile(net, backend="fx_fusion", dynamic=dynamic), []
    for at, frames in enumerate((1, 3, 3, 3)):
        args = torch.randn(1, 4, frames, 5, 7, dtype=dtype, device=device), *cache
        with inferring(may_compile=at < 3):
            _, *cache = got = compiled(*args)
            assert ops_called(compiled, *args) == ["conv_window"]
        assert_like_eager(net, args, got)
        assert cache[0].untyped_storage().nbytes() == cache[0].nbytes  # and not the whole window


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("between", [layers.by_frame, layers.in_a_branch])
def test_clips(between, device):
    net, x = Net(between, dims=3).to(device), torch.randn(2, 4, 4, 5, 6, device=device)
    compiled = run_compiled(net, x)
    assert compiled.ops == ["group_moments", "conv_window"]
    assert_like_eager(net, [x], compiled.output)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_copies_of_a_window_stay_apart(layout, device):
    net = Net(layers.with_copies).to(device, memory_format=layout)
    compiled = run_compiled(net, torch.randn(2, 4, 9, 10, device=device))
    assert compiled.ops == ["conv_window"]
    assert len({each.untyped_storage().data_ptr() for each in compiled.output}) == 5


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_package_calls_an_op_that_has_no_operands(device, tmp_path):
    net, x = Net(layers.residual, **SAME).to(device), torch.randn(2, 4, 9, 10, device=device)
    net.first.bias = None
    with everywhere(), torch.no_grad():
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(net, (x,)),
            package_path=str(tmp_path / "net.pt2"),
            inductor_configs=fx_fusion.options(),
        )
    package = torch._inductor.aoti_load_package(path)
    assert "group_moments" in ops_called(package, x)
    assert_like_eager(net, [x], package(x))


@pytest.mark.parametrize("device", DEVICES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_that_depends_on_data_keeps_its_layout(device):
    net, other = Net(layers.causal, dims=3).to(device), torch.nn.Conv3d(4, 8, 1).to(device)

    def both(x, mask):
        chosen = x[mask.nonzero()[:, 0]]
        torch._check(chosen.shape[0] > 0)
        return net(x), other(chosen)

    args = torch.randn(3, 4, 3, 5, 7, device=device), torch.tensor([1, 0, 1], device=device)
    got = run_compiled(both, *args).output
    with torch.no_grad():
        assert all(relative_error(*pair) < 5e-3 for pair in zip(got, both(*args), strict=True))
        rows = fx_fusion.explain(both, *args).sites
    assert any("depend on data" in (x.reason or "") for x in rows if x.kind == "conv_layout")


def test_one_frame_meets_one_tap():
    found = counts(Net(layers.causal, dims=3), torch.randn(1, 4, 1, 5, 7))
    assert (found["conv_taps"], found["conv_padding"], found["conv_window"]) == (2, 1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_repeated_frame_is_a_border_and_channels_are_widened(device):
    net = Net(layers.first_frame_repeated, dims=3, padding=(0, 1, 1), padding_mode="reflect")
    net, x = net.to(device), torch.randn(2, 4, 3, 5, 6, device=device)
    found, compiled = counts(net, x), run_compiled(net, x)
    assert (found["conv_widening"], compiled.ops) == (2, ["conv_window"])
    assert_like_eager(net, [x], compiled.output)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nearest", "residual", "reflected"])
def test_a_new_resolution_compiles_nothing(name, device):
    between, options, _ = PICTURES[name]
    net = Net(between, **options).to(device)
    compiled = torch.compile(net, backend="fx_fusion", dynamic=True)
    for at, area in enumerate([(9, 10), (12, 7), (33, 64)]):
        x = torch.randn(3, 4, *area, device=device)
        with inferring(may_compile=at == 0):
            assert_like_eager(net, [x], compiled(x))
            assert "conv_window" in ops_called(compiled, x)


def test_with_gradients_it_stays_with_inductor():
    report = fx_fusion.explain(Net(layers.residual, **SAME), torch.randn(2, 4, 9, 10))
    rows = [row for row in report.sites if row.kind.startswith(("conv", "group"))]
    assert len(rows) == 3
    assert all("no_grad" in row.reason for row in rows)


@pytest.mark.parametrize(
    "flag",
    ["conv_taps", "conv_padding", "conv_upsample", "conv_layout", "conv_window", "group_moments"],
)
def test_each_rewrite_has_a_flag(flag):
    def between(net, h):
        clip = torch.nn.functional.interpolate(net.groups(h), scale_factor=(1.0, 2.0, 2.0))
        return layers.causal(net, net.second(clip)), net.second(net.groups(h))

    net, x = Net(between, dims=3, padding=(1, 0, 0)), torch.randn(1, 4, 1, 5, 7)
    assert counts(net, x)[flag] > 0
    with fx_fusion.config.patch(**{flag: False}):
        assert counts(net, x)[flag] == 0
        assert_like_eager(net, [x], run_compiled(net, x).output)


def test_a_comparison_with_a_marker_breaks_only_other_backends():
    def scaled(x, marker):
        return x if marker == "Rep" else x * (1 + (marker != "Rep"))

    x = torch.ones(3)
    assert torch.equal(torch.compile(scaled, backend="fx_fusion", fullgraph=True)(x, x), 2 * x)
    if torch.__version__ < "2.12":
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(scaled, backend="eager", fullgraph=True)(x, x)
