"""cuDNN's attention has right gradients, however they lie. `fake_cuda` checks the layouts."""

import pytest
import torch
import torch.nn.functional as F
from harness import everywhere, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from trained import step

from benchmarks import workloads


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_attention_whose_gradient_is_a_slice_of_a_layers(batch, has_adapter):
    """As in FLUX, a plain block and a parallel one have the same layouts of Q, K and V."""

    def attend(q):
        return F.scaled_dot_product_attention(*[q.unflatten(2, (2, 64)).transpose(1, 2)] * 3)

    def model(x, base, down, up):
        x = attend(x).transpose(1, 2).flatten(2) @ base[:128]
        x = torch.cat([attend(x).transpose(1, 2).flatten(2), x.sin()], 2)
        return x @ base + x @ down @ up if has_adapter else x @ base

    shapes = (batch, 136, 128), (256, 128), (256, 8), (8, 128)
    args = [(torch.randn(*x, device="cuda") / 8).bfloat16().requires_grad_() for x in shapes]
    with everywhere(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = step(torch.compile(model, backend="fx_fusion", dynamic=False), args)
    want = step(model, [x.detach().double().requires_grad_() for x in args])
    assert relative_error(got[1][0], want[1][0]) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_eager_code_with_another_layout_runs_before_and_after(dropout):
    def model(x, weight):
        q = x.unflatten(2, (2, 64)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, q, q, dropout_p=dropout)
        return torch.cat([attended.transpose(1, 2).flatten(2), x.sin()], 2) @ weight

    def seeded(run):
        torch.manual_seed(0)
        return step(run, args)

    shapes = (2, 152, 128), (256, 128)
    args = [(torch.randn(*x, device="cuda") / 8).bfloat16().requires_grad_() for x in shapes]
    with everywhere(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        compiled = torch.compile(model, backend="fx_fusion")
        before, got, after = map(seeded, (model, compiled, model))
    assert relative_error(got, before) < 0.01 and relative_error(after, before) < 0.01


@pytest.mark.gpu
@pytest.mark.slow
def test_a_full_fine_tune_of_flux_has_the_gradients_of_another_back_end():
    """At its real width and size, with two blocks of each kind."""
    flux = workloads.FLUX
    model, inputs = flux.load(flux.layers(2), "cuda", tiny=False)
    names, weights = zip(*model.requires_grad_(True).named_parameters(), strict=True)

    def gradients(attention):
        with everywhere(), sdpa_kernel(attention):
            return step(lambda: model(**inputs)[0], (), weights)[1]

    want = gradients(SDPBackend.FLASH_ATTENTION)
    model.compile_repeated_blocks(backend="fx_fusion")
    pairs = zip(names, gradients(SDPBackend.CUDNN_ATTENTION), want, strict=True)
    # A key's bias has next to no gradient, as the softmax takes it out again.
    errors = {name: relative_error(*pair) for name, *pair in pairs if name.endswith("weight")}
    print(f"worst of {len(errors)} weights: {max(errors.values()):.4f}")
    assert max(errors.values()) < 0.05, errors
