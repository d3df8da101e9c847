"""Small layers between convolutions, in the ways that VAEs write them."""

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 16


class Net(nn.Module):
    """`between(net, h, *others)` is given the first convolution's result."""

    def __init__(self, between, dims=2, **second):
        super().__init__()
        conv = nn.Conv2d if dims == 2 else nn.Conv3d
        self.first, self.between = conv(4, CHANNELS, 3, padding=1), between
        self.second = conv(CHANNELS, CHANNELS, **{"kernel_size": 3} | second)
        self.group_norm = nn.GroupNorm(4, CHANNELS)
        self.gamma = nn.Parameter(torch.randn(CHANNELS, *[1] * dims))
        for each in self.group_norm.parameters():
            nn.init.normal_(each)

    def rms(self, h):
        return F.silu(F.normalize(h, dim=1) * CHANNELS**0.5 * self.gamma)

    def groups(self, h):
        return F.silu(self.group_norm(h))

    def forward(self, x, *others):
        return self.between(self, self.first(x), *others)


def padded(amounts, mode="constant", value=None):
    return lambda net, h: net.second(F.pad(net.rms(h), amounts, mode, value))


def upsampled(**options):
    return lambda net, h: net.second(F.interpolate(net.rms(net.second(net.rms(h))) + 1, **options))


def padded_twice(net, h):
    return net.second(F.pad(F.pad(net.rms(h), (1, 1, 0, 2)), (2, 0, 1, 1), "reflect"))


def residual(net, h):
    for _ in range(3):
        h = (h + net.second(net.groups(h))) / 1.5
    return h


def far_from_zero(net, h):
    return net.second(net.groups(h + 1000))


def with_a_group_of_zeros(net, h):
    return net.second(net.groups(h * (torch.arange(CHANNELS, device=h.device) >= 4)[:, None, None]))


def by_timestep(net, h):
    scale, shift = h.mean((2, 3), keepdim=True).sin(), h.amax((2, 3), keepdim=True)
    return net.second(F.silu(net.group_norm(h) * (1 + scale) + shift))


def by_pixel(net, h):
    scale, shift = net.second(h), net.second(-h)
    return net.second(F.silu(net.group_norm(h) * scale + shift))


def layer_norm_over_channels(net, h):
    return net.second(F.gelu(F.layer_norm(h.movedim(1, -1), (CHANNELS,)).movedim(-1, 1)))


def norm_over_the_width(net, h):
    return net.second(F.silu(F.normalize(h, dim=-1)))


def viewed_behind(net, h):
    return net.second(net.rms(h)).view(len(h), -1).cumsum(1)


def window_is_returned(net, h):
    window = F.pad(y := net.rms(h), (1, 1, 1, 1), "replicate")
    return net.second(window), window, y, h


def read_by_storage(net, h):
    return net.second(net.rms(h)).as_strided((5, 7), (7, 1), 3) + 1


def by_frame(net, h):
    frames = net.group_norm(h.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(h), -1))
    return net.second(F.silu(frames.transpose(1, 2)))


def in_a_branch(net, h):
    y = net.second(net.groups(h))
    return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))


def with_copies(net, h):
    y = net.rms(h)
    z = y.clone()
    return net.second(z), y, z, *(y.clone(memory_format=torch.channels_last) for _ in range(2))


def causal(net, h, cache=None):
    y = net.rms(h)
    clip = y if cache is None else torch.cat([cache, y], 2)
    window = F.pad(clip, (1, 1, 1, 1, 2 - (clip.shape[2] - y.shape[2]), 0))
    return net.second(window), clip[:, :, -2:].clone()


def first_frame_repeated(net, h):
    y = net.rms(h)
    return net.second(torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y], 2))
