"""Whole convolutions by Winograd: sizes, slabs, layouts, and the range of fp16."""

from unittest import mock

import torch
from float64_formulas import Exact

from fx_fusion._fusions.winograd import slabs
from fx_fusion._fusions.winograd.op import direct, winograd

# Three roundings to fp16 err by 2**-10.3 of the terms' root mean square. This is five times that.
SLACK = 2**-8


def exactly(x, weight, padding):
    """The transforms pair each tap with each pixel that the filter covers."""
    x, weight = x.double().cpu(), weight.double().cpu()
    spread = weight.square().mean((-2, -1), keepdim=True).expand_as(weight)
    terms = direct(x.square(), spread, padding).sqrt()
    return Exact(direct(x, weight, padding), SLACK * terms)


def case(shape, filters, padding, *, depth=(), lines=None, layout="dense", change=None):
    def run(space):
        shapes = shape, (filters, *depth, 3, 3, shape[-1])
        x, weight = (space.random(each, torch.bfloat16, layout) for each in shapes)
        if change:
            change(x, weight)
        x, weight = x.movedim(-1, 1), weight.movedim(-1, 1)
        space.remember()
        with mock.patch.object(slabs, "lines_in", (lambda *_: lines) if lines else slabs.lines_in):
            got = winograd(x, weight, padding, 1e9)
        space.assert_untouched()
        want = exactly(x, weight, padding)
        # The difference of two infinities may stand for one.
        is_finite = want.value.isfinite()
        want = Exact(want.value.where(is_finite, torch.nan), want.slack)
        space.assert_result(got.where(got.isfinite(), torch.nan), want, torch.bfloat16)

    return run


def scaled(gain, weights):
    """Each is a number, or one for each channel."""

    def change(x, weight):
        x.mul_(torch.as_tensor(gain, device=x.device))
        weight.mul_(torch.as_tensor(weights, device=x.device))

    return change


def filters_of_all_sizes(x, weight):
    weight.mul_(torch.logspace(-30, 30, len(weight), device=x.device).view(-1, 1, 1, 1, 1))


def a_loud_filter_that_skips_a_channel(x, weight):
    weight[0] *= 1e6
    weight[0, ..., 0] = 0


def two_kinds_apart(gain, weights):
    """Every other filter reads only every other channel, and those are loud."""

    def change(x, weight):
        x[..., ::2] *= gain
        weight[::2] *= weights
        weight[::2, ..., 1::2], weight[1::2, ..., ::2] = 0, 0

    return change


def one_loud_weight(x, weight):
    weight[0, 1, 1, 1, 0] = 1e10


def loud_taps_on_zero_frames(x, weight):
    x[:, :2] = 0
    weight[:, :2] *= 1e10


def a_channel_for_each_filter(x, weight):
    x.mul_(POWERS.to(x.device))
    weight.mul_(torch.eye(16, device=x.device).view(16, 1, 1, 1, 16))


def one_channel_of_the_least_weights(x, weight):
    weight[..., 1:] = 0
    scaled(1e36, 1e-37)(x, weight)
    weight[weight.abs() < 2**-126] = 0  # some CPUs' own convolution flushes these


def all_at_the_bound(x, weight):
    """Each product in the plane of the sums is as large as its scales allow."""
    x.fill_(2 - 2**-7)
    weight.fill_(2 - 2**-7)


def with_nothing(x, weight):
    x[..., 3], weight[..., 3], weight[5], x[1] = 0, 1e30, 0, 0


def with_specials(x, weight):
    x[0, 0, 0, 0, 1], x[0, 3, 2, 3, 2], x[1, 1, 3, 5, 7] = torch.nan, torch.inf, -torch.inf


def one_hot_pixel(x, weight):
    x[:, 1, 2, 2, 3] = 1e20


def pixels_of_all_sizes(x, weight):
    x.mul_(10 ** (10 * x[..., :1].clamp(-2, 2)))


def a_loud_last_frame(x, weight):
    x[:, -1] *= 1e12


def cached_frames_of_other_gains(x, weight):
    scaled(1, 1 / POWERS)(x, weight)
    x[:, 2:] *= POWERS.to(x.device)


def a_loud_first_frame(x, weight):
    x[:, 0] *= 1e12


def a_loud_frame_that_no_tap_reads(x, weight):
    x[:, 0] *= 1e12
    weight[:, 0] = 0


def a_loud_first_image(x, weight):
    x[0] *= 1e12


def clip(change):
    return case((2, 6, 5, 6, 16), 16, [0, 1, 1], depth=[3], change=change)


POWERS = torch.logspace(-6, 4, 16)
CASES = {
    "pictures": case((3, 6, 8, 16), 16, [1, 1], change=a_loud_first_image),
    "no_pictures": case((0, 6, 8, 16), 16, [1, 1]),
    "pictures_in_slabs": case((3, 5, 3, 16), 16, [1, 1], lines=1),
    "odd_sizes_in_slabs": case((1, 5, 9, 7, 16), 16, [0, 1, 1], depth=[3], lines=1),
    "no_padding": case((2, 7, 5, 16), 16, [0, 0], lines=1),
    "wide_padding": case((1, 2, 3, 4, 16), 16, [2, 2, 2], depth=[3], lines=1),
    "one_pixel": case((1, 3, 1, 1, 16), 16, [0, 1, 1], depth=[3]),
    "slabs_of_many_frames": case((2, 11, 9, 3, 16), 16, [1, 1, 1], depth=[3], lines=13),
    "two_taps_in_time": case((2, 8, 3, 3, 12), 20, [1, 1, 0], depth=[2], layout="odd_rows"),
    "channels_apart": case((1, 4, 5, 12), 8, [1, 1], layout="transposed"),
    "many_channels": case((1, 4, 2, 3, 2056), 12, [0, 1, 1], depth=[3], layout="ringed"),
    "a_loud_filter": case((1, 4, 4, 1024), 4, [1, 1], change=a_loud_filter_that_skips_a_channel),
    "many_filters": case((1, 4, 2, 3, 8), 1028, [0, 1, 1], depth=[3]),
    "quiet_filters_in_slabs": case(
        (1, 3, 5, 3, 136), 136, [1, 1, 0], depth=[3], lines=2, change=two_kinds_apart(1e10, 1)
    ),
    "a_causal_first_frame": case(
        (1, 3, 5, 6, 16), 16, [0, 1, 1], depth=[3], change=loud_taps_on_zero_frames
    ),
    "quiet_filters_in_pictures": case((2, 4, 5, 16), 16, [1, 1], change=two_kinds_apart(1, 1e10)),
    **{f"apart_by_{by:.0e}": clip(two_kinds_apart(by, 1)) for by in (1e4, 1e5, 1e6, 1e7)},
    **{
        f"gain_{gain:.0e}_weights_{weights:.0e}": clip(scaled(gain, weights))
        for gain, weights in [(1e-6, 1e-6), (1e-6, 1e4), (1e4, 1e4), (5e37, 1e-30), (1e-36, 1e36)]
    },
    "near_the_largest": clip(scaled(1e18, 3e18)),
    "one_loud_channel": clip(scaled([1000.0] + [1.0] * 15, 1)),
    "gains_that_the_weights_undo": clip(scaled(POWERS, 1 / POWERS)),
    **{
        change.__name__: clip(change)
        for change in (
            filters_of_all_sizes,
            one_loud_weight,
            a_channel_for_each_filter,
            one_channel_of_the_least_weights,
            all_at_the_bound,
            with_nothing,
            with_specials,
            one_hot_pixel,
            pixels_of_all_sizes,
            a_loud_last_frame,
            cached_frames_of_other_gains,
            a_loud_first_frame,
            a_loud_frame_that_no_tap_reads,
        )
    },
}
