"""What lies between two convolutions: windows, and the moments of groups of channels."""

import itertools

import torch
import torch.nn.functional as F
from cases_forms import normed, value_of
from float64_formulas import SUM_UNITS, UNIT, Exact, activated, cat, exact
from torch import bfloat16, float16, float32

from fx_fusion._forms import codec
from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._fusions.window.form import Border, Frames, Moments, PixelOp, Pixels, Window

CASES = {}


def case(run):
    def register(build):
        def make(space):
            return lambda *shape, dtype=bfloat16, lay="dense": space.random(shape, dtype, lay)

        CASES[build.__name__] = lambda space: run(space, build(make(space)))
        return build

    return register


def link(kind, *terms, constant=0.0, group=1):
    return PixelOp(kind, Coefficient(terms, constant), group)


def through(chain, x):
    for each in chain:
        other = value_of(each.operand, None)
        if each.group > 1:
            other = other.rearranged(lambda t, group=each.group: t.repeat_interleave(group, -1))
        if each.kind == "over":
            other = Exact(1 / other.value, other.slack / other.value**2)
        other = -other if each.kind == "minus" else other
        x = x + other if each.kind in ("plus", "minus") else x * other
    return x


def read(space, pixels, kept):
    """Checks the next of `kept`, as all that follows starts from its rounded values."""
    x = through(pixels.chain, exact(pixels.x))
    if pixels.kept:
        space.assert_result(stored := next(kept), x, pixels.kept)
        return exact(stored)
    return x


def bordered(x, form, fill):
    x = x.movedim(-1, 1)
    for behind, border in enumerate(reversed(form.borders)):
        amounts = [0, 0] * behind + [border.before, border.after] + [0, 0] * (2 - behind)
        x = F.pad(x, amounts, border.kind, fill if border.kind == "constant" else None)
    return F.pad(x.movedim(1, -1), (0, form.zeros))


def run_window(space, form):
    space.remember()
    window, *kept = torch.ops.fx_fusion.conv_window(*codec.arguments(form))
    parts, kept = [], iter(kept)
    for piece in form.pieces:
        x = through(piece.chain, normed(read(space, piece.pixels, kept), piece.norm))
        parts.append(activated(x, piece.function, form.dtype))
    clip = cat(parts, 1)
    want = Exact(bordered(clip.value, form, form.fill), bordered(clip.slack, form, 0.0))
    space.assert_result(window, want, form.dtype)
    assert window.is_contiguous()
    space.assert_untouched()


def run_moments(space, form):
    space.remember()
    moments, *kept = torch.ops.fx_fusion.group_moments(*codec.arguments(form))
    x = read(space, form.pixels, iter(kept))
    x = x.rearranged(lambda t: t.flatten(1, 3).unflatten(-1, (form.groups, -1)))
    length = -(-x.value.shape[1] // form.runs)
    want = Exact(*torch.zeros(2, *moments.shape, dtype=torch.float64))
    for image, group, run in itertools.product(*map(range, want.value[:, :, 0].shape)):
        own = x[image, run * length : (run + 1) * length, group]
        if count := own.value.numel():
            mean = own.value.mean()
            distances = (own.value - mean).abs()
            # A mean is known to a unit of itself, and the sums to a few of the largest distance.
            doubt = own.slack.max() + UNIT * (2 * mean.abs() + SUM_UNITS * distances.max())
            slacks = doubt * 0, doubt, (doubt * (2 * distances + doubt)).sum() * 2
            values = doubt * 0 + count, mean, distances.square().sum()
            want.value[image, group, :, run] = torch.stack(values)
            want.slack[image, group, :, run] = torch.stack(slacks)
    space.assert_result(moments, want, float32)
    space.assert_untouched()


def channels_first(make, images, *sizes, **options):
    return make(images, sizes[-1], *sizes[:-1], **options).movedim(1, -1)


def unit_length(make, channels):
    return Norm("l2", 1e-12, Coefficient((make(channels),)), gain=channels**0.5)


@case(run_window)
def cached_frames_and_wider_channels(make):
    pixels = Pixels(make(2, 3, 3, 5, 96), (link("plus", make(96)),))
    new = Frames(pixels, unit_length(make, 96), function="silu")
    return Window((Frames(Pixels(channels_first(make, 2, 2, 3, 5, 96))), new), bfloat16, zeros=32)


@case(run_window)
def a_kept_residual_within_reflections(make):
    x, skip = make(1, 2, 4, 3, 256, lay="ringed"), make(1, 2, 4, 3, 256)
    chain = link("plus", make(256)), link("plus", skip, make(256)), link("over", constant=1.5)
    behind = link("times", make(1, 1, 1, 1, 256), constant=1.0), link("plus", make(256))
    piece = Frames(Pixels(x, chain, bfloat16), Norm("rms", 1e-6), behind, "silu")
    borders = Border(2, 0, "replicate"), Border(1, 1, "reflect"), Border(2, 1, "reflect")
    return Window((piece,), bfloat16, borders)


@case(run_window)
def group_statistics_as_operands(make):
    mean, scale = (make(2, 1, 1, 1, 32, dtype=float32) for _ in range(2))
    statistics = link("minus", mean, group=10), link("times", scale, group=10)
    chain = *statistics, link("times", make(320, dtype=float16))
    piece = Frames(Pixels(make(2, 1, 3, 7, 320, dtype=float16)), None, chain, "silu")
    return Window((piece,), float16, (Border(), Border(0, 1), Border(0, 1)))


@case(run_window)
def conditioned_by_pixel_in_float32(make):
    x, scale, shift = (make(1, 2, 2, 3, 1024, dtype=float32) for _ in range(3))
    chain = link("times", scale), link("plus", shift)
    piece = Frames(Pixels(x), Norm("layer", 1e-5), chain, "gelu")
    return Window((piece,), float32, (Border(1, 1), *[Border(1, 1, "replicate")] * 2), fill=-2.5)


@case(run_window)
def odd_channels_between_two_pieces(make):
    before, after = make(3, 1, 2, 9, 7, lay="odd_rows"), channels_first(make, 3, 2, 2, 9, 7)
    new = Frames(Pixels(make(3, 1, 2, 9, 7, dtype=float32, lay="shifted")), Norm("rms", 1e-6))
    pieces = Frames(Pixels(before)), new, Frames(Pixels(after))
    return Window(pieces, bfloat16, (Border(1, 2, "replicate"), Border(), Border(1, 0)), zeros=3)


@case(run_window)
def no_images(make):
    return Window((Frames(Pixels(make(0, 1, 2, 3, 8)), Norm("rms", 1e-6)),), bfloat16)


@case(run_moments)
def moments_of_a_kept_sum(make):
    x, skip = make(2, 1, 9, 11, 128), make(2, 1, 9, 11, 128, lay="ringed")
    return Moments(Pixels(x, (link("plus", make(128)), link("plus", skip)), bfloat16), 32, 2)


@case(run_moments)
def moments_far_from_zero(make):
    x = make(1, 2, 5, 7, 320, dtype=float32)
    return Moments(Pixels(x, (link("plus", constant=1000.0),)), 32, 3)


@case(run_moments)
def moments_near_the_limit_of_float16(make):
    x = make(1, 1, 4, 5, 2560, dtype=float16)
    x.mul_(1000).add_(58000)[..., :80] = 0
    return Moments(Pixels(x), 32, 1)


@case(run_moments)
def moments_with_empty_runs(make):
    return Moments(Pixels(make(3, 1, 1, 5, 6, lay="odd_rows")), 2, 8)
