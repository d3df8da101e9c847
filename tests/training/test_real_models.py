"""Training real diffusers and transformers models, unmodified."""

import copy
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch
from harness import everywhere, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from trained import Graphs, step
from zoo import EXPECTED, ZOO, wide_wan

import fx_fusion
from benchmarks import uses


@torch.no_grad()
def build(name, dtype, *, adapters=False, device="cpu", alpha=8):
    model, inputs = (ZOO | {"wide_wan": wide_wan})[name](device, dtype)
    layers = uses.token_layers([model], partial(model, **inputs), uses.FEWEST_TINY_TOKENS)
    if adapters:
        uses.add_adapters(model, layers, rank=4, alpha=alpha)
    return model.requires_grad_(True) if not adapters else model, inputs


def gradients(run, model, inputs, seed=0):
    _, found = step(lambda: run(**inputs)[0], (), list(model.parameters()), seed)
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "wan" else pytest.mark.slow) for name in ZOO]
)
def test_every_site_is_fused_in_both_directions(name):
    model, inputs = build(name, torch.bfloat16)
    with everywhere():
        report = fx_fusion.explain(model, **inputs)
    expected = {kind: getattr(EXPECTED[name], kind) for kind in report.counts}
    for direction in ("forward", "backward"):
        fused = Counter(
            row.kind for row in report.sites if row.fused and row.direction == direction
        )
        assert {kind: fused[kind] for kind in expected} == expected, report


@pytest.mark.parametrize(
    ("name", "adapters"),
    [
        ("qwen3", True),
        pytest.param("flux", True, marks=pytest.mark.slow),
        *(
            pytest.param(x, False, marks=pytest.mark.slow)
            for x in ("wan22_ti2v", "z_image", "cogvideox")
        ),
    ],
)
def test_each_gradient_is_eagers_in_float32(name, adapters):
    (model, inputs), graphs = build(name, torch.float32, adapters=adapters), Graphs()
    got, want = (
        gradients(run, model, inputs) for run in (torch.compile(model, backend=graphs), model)
    )
    assert graphs.kernels
    assert [each is None for each in got] == [each is None for each in want]
    size = max(each.norm() for each in want if each is not None)
    for ours, eagers in zip(got, want, strict=True):
        assert ours is None or (ours - eagers).norm() <= 1e-4 * eagers.norm() + 1e-6 * size


ACCURACY_CASES = [
    *product(["flux", "wide_wan", "qwen_image", "z_image", "qwen3"], [False, True]),
    ("wan", False),
]


@pytest.fixture
def sound_attention():
    """cuDNN's gradients for FLUX are wrong in torch 2.11, under stock Inductor too."""
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("sound_attention")
@pytest.mark.parametrize(("name", "adapters"), ACCURACY_CASES)
def test_gradients_are_as_accurate_as_inductors(name, adapters, record_property):
    """The adapters have the benchmark's scale, a quarter."""
    built = build(name, torch.bfloat16, adapters=adapters, device="cuda", alpha=1)
    ours, stock, _ = gradient_errors(*built)
    record_property("error_ratio", worst := (ours / stock).max().item())
    assert worst <= 1.1


@pytest.mark.gpu
@pytest.mark.usefixtures("sound_attention")
def test_on_narrow_rows_eagers_error_is_the_limit(record_property):
    """A norm reads a stored sum after its rounding, as eager's does. There Inductor's does not."""
    built = build("wan", torch.bfloat16, adapters=True, device="cuda", alpha=1)
    ours, stock, eager = gradient_errors(*built)
    record_property("error_ratio", (ours / stock).max().item())
    record_property("of_the_limit", worst := (ours / eager.maximum(1.1 * stock)).max().item())
    assert worst <= 1


@pytest.mark.gpu
@pytest.mark.usefixtures("sound_attention")
@pytest.mark.parametrize("name", ["flux", "wan", "wide_wan"])
def test_adapters_as_large_as_their_layers_are_as_accurate_as_in_eager(name, record_property):
    """Such a term is rounded before the layer's is added to it; see Limits in docs/training.md."""
    ours, stock, eager = gradient_errors(*build(name, torch.bfloat16, adapters=True, device="cuda"))
    record_property("error_ratio", (ours / stock).max().item())
    record_property("against_eager", worst := (ours / eager).max().item())
    assert worst <= 1.1


def gradient_errors(model, inputs, draws=64):
    """Ours, Inductor's and eager's. One draw of so small a model is noisy, so they are pooled.

    The weights are drawn too. Otherwise a padding token would have the same errors in every draw.
    """
    exact, start, squares = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict()), 0
    runs = torch.compile(model, backend="fx_fusion"), torch.compile(model), model
    for seed in range(draws):
        weights = {name: x * (1 + torch.randn_like(x) / 8) for name, x in start.items()}
        model.load_state_dict(weights)
        exact.load_state_dict(weights)
        inputs = tree_map_only(
            torch.Tensor, lambda x: torch.randn_like(x) if x.dtype == torch.bfloat16 else x, inputs
        )
        if "input_ids" in inputs:
            inputs["input_ids"] = torch.randint_like(inputs["input_ids"], model.config.vocab_size)
        wide = tree_map_only(
            torch.Tensor, lambda x: x.double() if x.dtype == torch.bfloat16 else x, inputs
        )
        want = gradients(exact, exact, wide, seed)
        with everywhere():
            got = [gradients(run, model, inputs, seed) for run in runs]
        errors = [
            [(a - b).square().sum() for a, b in zip(each, want, strict=True) if b is not None]
            for each in got
        ]
        squares += torch.stack(list(map(torch.stack, errors)))
    return squares[:, squares.any(0)].sqrt()  # a gradient of zero has no error


@pytest.mark.gpu
def test_200_steps_follow_eagers_loss_as_closely_as_inductor_does(record_property):
    """Float32 weights under autocast. One seed's distance varies by a third, so many are pooled."""
    model, inputs = build("wan", torch.float32, device="cuda")
    start = copy.deepcopy(model.state_dict())

    def curve(run, seed):
        torch.manual_seed(seed)
        model.load_state_dict({key: x + 0.002 * torch.randn_like(x) for key, x in start.items()})
        optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), []
        for _ in range(200):
            x = torch.randn_like(inputs["hidden_states"])
            with torch.autocast("cuda", torch.bfloat16):
                loss = (run(**inputs | {"hidden_states": x})[0].float() - x).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    runs = model, torch.compile(model, backend="fx_fusion"), torch.compile(model)
    with everywhere():
        eager, ours, stock = (torch.stack([curve(run, seed) for seed in range(24)]) for run in runs)
    assert (eager[:, -10:].mean(1) < eager[:, :10].mean(1) / 4).all()
    distances = relative_error(ours, eager), relative_error(stock, eager)
    record_property("distances", distances)
    assert distances[0] <= 1.1 * distances[1]
