"""One warning for a model in eval mode that loses sites because gradients are on."""

import warnings

import pytest
import torch
from blocks import WIDTH, assert_close, modulate
from harness import everywhere
from torch import nn

from fx_fusion._compiler import gradients


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        return modulate(x @ x.mT @ x * self.scale, x[:, :1] * self.scale, self.shift)


@pytest.fixture(autouse=True)
def _warn_anew(monkeypatch):
    monkeypatch.setattr(gradients, "_has_warned", False)


def count_warnings(model, x=None, backend="fx_fusion", training=False):
    torch._dynamo.reset()
    x = torch.randn(2, 6, WIDTH) if x is None else x
    with (
        everywhere(enabled=True, training=training),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert_close(torch.compile(model, backend=backend)(x), model(x))
    return sum("gradients are on" in str(each.message) for each in caught)


@pytest.mark.parametrize("backend", ["fx_fusion", "inductor"])
def test_it_warns_once(backend, without_codegen):
    model = Modulated().eval()
    assert [count_warnings(lambda x: model(x), backend=backend) for _ in range(2)] == [1, 0]


def test_it_is_silent_if_the_sites_fuse_with_their_gradients(without_codegen):
    assert count_warnings(Modulated().eval(), training=True) == 0


@pytest.mark.parametrize("why", ["training", "no_grad", "frozen", "adapter", "guided", "no site"])
def test_it_is_silent_otherwise(why, without_codegen):
    model = (nn.Linear(WIDTH, WIDTH) if why == "no site" else Modulated()).train(why == "training")
    x = torch.randn(2, 6, WIDTH, requires_grad=why in ("guided", "frozen"))
    if why == "frozen":  # a teacher or a loss, which gradients pass through
        model, x = model.requires_grad_(False), 2 * x
    if why == "adapter":
        model.shift.requires_grad_(False)
    with torch.set_grad_enabled(why != "no_grad"):
        assert count_warnings(model, x) == 0
