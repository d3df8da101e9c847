"""The maths of the ops in float64, sharing no code with them.

Each value carries a bound on how far float32 arithmetic may stray from it. A result must lie
within that bound plus one rounding to its dtype, so there is no tolerance to choose for each test.
"""

import math
from dataclasses import dataclass

import torch

UNIT = 2.0**-24  # the relative error of one float32 rounding
SUM_UNITS = 8  # of a sum in any sensible order, relative to the sum of the magnitudes
FUNCTION_UNITS = 4  # CUDA documents 2 ulp for rsqrtf and tanhf
GRADIENT_UNITS = 32  # of a norm's backward and a sum over tokens, relative to the largest result
QUICK_UNITS = 64  # of an activation on its way to 16 bits, whose own rounding is 8,192 or more

# In forms that lose nothing in the negative tail.
ACTIVATIONS = {
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "gelu": lambda x: x * torch.erfc(-x * math.sqrt(0.5)) / 2,
    "silu": lambda x: x * torch.sigmoid(x),
}


@dataclass
class Exact:
    value: torch.Tensor
    slack: torch.Tensor

    def __add__(self, other):
        other = exact(other)
        return _rounded(self.value + other.value, self.slack + other.slack)

    def __mul__(self, other):
        other = exact(other)
        slack = self.value.abs() * other.slack + other.value.abs() * self.slack
        return _rounded(self.value * other.value, slack + self.slack * other.slack)

    def __neg__(self):
        return Exact(-self.value, self.slack)

    def __getitem__(self, index):
        return self.rearranged(lambda tensor: tensor[index])

    def rearranged(self, move):
        return Exact(move(self.value), move(self.slack))

    def mean(self, dims):
        slack = self.slack + SUM_UNITS * UNIT * self.value.abs()
        return _rounded(self.value.mean(dims, keepdim=True), slack.mean(dims, keepdim=True))

    def rsqrt(self):
        value = self.value.rsqrt()
        return _rounded(value, value * self.slack / (2 * self.value), FUNCTION_UNITS)

    def tanh(self):
        return _rounded(self.value.tanh(), self.slack, FUNCTION_UNITS)

    def clamp(self, low, high=None):
        return Exact(self.value.clamp(low, high), self.slack)


def exact(given):
    """A copy of a tensor or number, so that it outlives a write in place."""
    if isinstance(given, Exact):
        return given
    value = torch.as_tensor(given, dtype=torch.float64).to("cpu", copy=True)
    return Exact(value, (value - value.float()).abs().nan_to_num(0))


def _rounded(value, slack, units=1):
    return Exact(value, slack + units * UNIT * value.abs())


def cat(parts, dim):
    values, slacks = [part.value for part in parts], [part.slack for part in parts]
    return Exact(torch.cat(values, dim), torch.cat(slacks, dim))


def normalised(x, kind, eps, dims=(-1,)):
    x = exact(x)
    if kind == "layer":
        x = x + -x.mean(dims)
    mean_square = (x * x).mean(dims)
    if kind != "l2":
        return x * (mean_square + eps).rsqrt()
    count = torch.Size(x.value.shape[dim] for dim in dims).numel()
    return x * (mean_square * count).clamp(float(eps) ** 2).rsqrt()


def activated(x, function, dtype):
    """No slope exceeds 1.13. Each function is `x` times a factor that is known to a few units."""
    if function == "identity":
        return x
    slack = 1.13 * x.slack + FUNCTION_UNITS * UNIT * x.value.abs()
    units = QUICK_UNITS if dtype.itemsize == 2 else 1
    return _rounded(ACTIVATIONS[function](x.value), slack, units)


def blended(x, blend):
    """A weight's error grows with the distance of the two logs, from which it is computed."""
    own, other = (
        log.cpu().double().repeat_interleave(x.shape[-1] // log.shape[-1], -1)
        for log in (blend.own_log, blend.other_log)
    )
    is_alone = other == -math.inf
    lead = (own - other).where(~is_alone, math.inf)
    units = 2 * FUNCTION_UNITS + 3 * lead.abs().nan_to_num(0, posinf=0)
    first, second = (_rounded(each.sigmoid(), 0, units) for each in (lead, -lead))
    return exact(x) * first + exact(blend.other.cpu().where(~is_alone, 0)) * second


def rotated(x, cos, sin, interleaved, signs=(1, -1, 1, 1)):
    """`x * cos + partner(x) * sin` on the leading channels, with a table entry for each."""
    x, rotary = exact(x), cos.shape[-1]
    channel = torch.arange(rotary)
    second = channel % 2 == 1 if interleaved else channel >= rotary // 2
    partner = channel ^ 1 if interleaved else (channel + rotary // 2) % rotary
    cos = cos.cpu() * torch.where(second, signs[3], signs[0])
    sin = sin.cpu() * torch.where(second, signs[2], signs[1])
    return cat([x[..., :rotary] * cos + x[..., partner] * sin, x[..., rotary:]], -1)


def per_channel(table, interleaved):
    """A table with one entry for each pair, repeated for both of its channels."""
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


def assert_rounds_to(got, want, dtype):
    """`got` is `want` after float32 arithmetic and one rounding to `dtype`."""
    assert (got.dtype, got.shape) == (dtype, want.value.shape)
    got, info = got.cpu().double(), torch.finfo(dtype)
    slack = want.slack.nan_to_num(0, posinf=0)
    binade = (want.value.abs() + slack).clamp_min(info.smallest_normal).log2().floor().exp2()
    bound = slack + binade * info.eps / 2
    stored = want.value.to(dtype).double()
    same = (got == stored) | (got.isnan() & stored.isnan())
    wrong = ~torch.where(stored.isfinite(), (got - want.value).abs() <= bound, same)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} values are wrong, the first at {at}: "
            f"expected {want.value[at].item()} ± {bound[at].item():.2g}, got {got[at].item()}"
        )
