"""Quantisers as libraries and people write them. Each returns its codes, and then its scales."""

import torch
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from benchmarks import quantised

QUANTISERS = {"fp8_row": quantised.fp8, "fp8_groups": quantised.groups, "int8": quantised.int8}


def spelled(function):
    QUANTISERS[function.__name__] = function
    return function


@spelled
def fp8_tensor(x):
    scale = (x.abs().amax(dim=tuple(range(x.dim())), keepdim=True) / 448).float()
    return (x.float() / scale).clamp(-448, 448).to(e4m3), scale


@spelled
def whole_tensor_by_max(x):
    scale = x.abs().max().float().clamp(min=1e-12) / 448
    return (x.float() * scale.reciprocal()).clamp(-448, 448).to(e4m3), scale


@spelled
def a_scale_for_each_sample(x):
    scale = x.flatten(1).abs().amax(1).float() / 57344
    return (x.float() / scale[:, None, None]).to(e5m2), scale


@spelled
def bounds_on_the_maximum(x):
    scale = (x.abs().amax(-1, keepdim=True).clamp(0.7, 2.1) / 448).float()
    return (x.float() / scale).clamp(-448, 448).to(e4m3), scale


@spelled
def the_inverse_is_returned(x):
    factor = 57344 / x.float().abs().amax(-1, keepdim=True).clamp_min(1e-4)
    return (factor * x.float()).clamp(-57344, 57344).to(e5m2), factor.reciprocal(), factor


@spelled
def all_in_the_activations_dtype(x):
    scale = x.abs().max(dim=-1)[0] / 127 + 1e-5
    return (x / scale.unsqueeze(-1)).round().clamp(-127, 127).to(torch.int8), scale


@spelled
def clamped_and_then_rounded(x):
    scale = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).float() / 127.5
    return torch.round(torch.clamp(x / scale, -128, 127)).to(torch.int8), scale


@spelled
def groups_by_a_view(x):
    groups = x.float().unflatten(-1, (-1, 32))
    scale = torch.linalg.vector_norm(groups, float("inf"), -1, keepdim=True) / 448
    return (groups / scale).to(e4m3).flatten(-2), scale.squeeze(-1)


@spelled
def a_number(x):
    return ((x / 0.0137).clamp(-448, 448).to(e4m3),)


@spelled
def only_a_clamp(x):
    return (x.clamp(-2, 2).to(e4m3),)


def with_a_stored_scale(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(e4m3), (x * (1 / scale)).to(e5m2)


@spelled
def a_power_of_two(x):
    scale = torch.exp2(torch.log2(x.abs().amax(-1, keepdim=True).float() / 448).ceil())
    return (x.float() / scale).to(e4m3), scale


def a_root(x):
    scale = x.abs().amax(-1, keepdim=True).float().sqrt() / 64
    return (x.float() / scale).to(e4m3), scale


def along_the_tokens(x):
    scale = x.abs().amax(1, keepdim=True).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(e4m3), scale


def the_plain_maximum(x):
    scale = x.amax(-1, keepdim=True).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(e4m3), scale


def another_rows_maximum(x):
    scale = x.abs().amax(-1, keepdim=True).roll(1, 1).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(e4m3), scale


def groups_that_are_dealt_out(x):
    scale = x.unflatten(-1, (-1, 32)).abs().amax(-1).float() / 448
    return (x.float() / scale.repeat(1, 1, 32)).clamp(-448, 448).to(e4m3), scale


LOOK_ALIKES = [
    a_root, along_the_tokens, the_plain_maximum, another_rows_maximum,
    groups_that_are_dealt_out,
]  # fmt: skip
