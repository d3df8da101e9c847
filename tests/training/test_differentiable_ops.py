"""`fx_fusion.ops` under autograd. The values of the kernels are in `kernels/cases_backward.py`."""

import gc
import weakref

import pytest
import torch
from blocks import BATCH, HEAD, TOKENS, WIDTH, assert_close, heads, modulate, norm_rope, tables
from torch.autograd import forward_ad
from trained import step

from fx_fusion import ops


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def fused(x, y, gate, scale, weight, cos, sin):
    total, out = ops.adaln(y, scale, gate, residual=x, gate=gate)
    rope = cos[:, 0], sin[:, 0]
    return total, ops.norm_rope(heads(out), rope=rope, interleaved=False, q_weight=weight)


def plain(x, y, gate, scale, weight, cos, sin):
    total = x + gate * y
    return total, norm_rope(heads(modulate(total, scale, gate)), cos, sin, weight)


def arguments():
    rows = [learned(BATCH, count, WIDTH) for count in (TOKENS, TOKENS, 1, 1)]
    return *rows, learned(HEAD), *(each.requires_grad_() for each in tables())


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_every_argument_gets_its_gradient(backend):
    args, run = (
        arguments(),
        torch.compile(fused, backend=backend, fullgraph=True) if backend else fused,
    )
    assert_close(step(run, args), step(plain, args))


def test_a_clamp_stops_the_gradient_beyond_its_limit():
    x, y, _, scale, *_ = arguments()

    def clamped(x, y, scale):
        total = (x + y).clamp(-1, 1)
        return total, modulate(total, scale, 0)

    got = step(lambda x, y, scale: ops.adaln(y, scale, residual=x, clamp=1), (x, y, scale))
    assert_close(got, step(clamped, (x, y, scale)))


def test_a_second_derivative_is_refused():
    x = learned(3, 16)
    with pytest.raises(RuntimeError, match="adaln has no second derivative"):
        torch.autograd.grad(ops.adaln(x).sum(), x, create_graph=True)


def test_codes_have_no_gradient():
    with pytest.raises(ValueError, match=r"^x: expected no gradient, as a quantiser"):
        ops.adaln(learned(3, 16), quantise=torch.int8)


@pytest.mark.parametrize(
    "function",
    [
        ops.adaln,
        lambda x: ops.adaln_(x.clone()),
        lambda x: ops.adaln(torch.ones_like(x), x),
        lambda x: ops.norm_rope(x, rope=(torch.ones(3, 16), torch.ones(3, 16))),
        lambda x: ops.quantise(x)[1],
    ],
)
def test_forward_mode_is_refused(function):
    x = torch.randn(1, 3, 2, 16)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level():
        function(x)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("is_gate_learned", [False, True])
def test_the_branch_is_saved_only_for_a_learned_gate(is_gate_learned):
    x, gate = learned(3, 16), torch.randn(16, requires_grad=is_gate_learned)
    branch = x + 1
    _, out = ops.adaln(branch, residual=x, gate=gate)
    memory = weakref.ref(branch.untyped_storage())
    del branch
    gc.collect()
    assert out.requires_grad
    assert (memory() is not None) == is_gate_learned
