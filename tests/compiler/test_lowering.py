"""How Inductor lowers our ops, and what it lays out for them."""

import pytest
import torch
from blocks import BATCH, TOKENS, WIDTH, check, modulate, projection, run_python
from harness import DEVICES

from fx_fusion._library.family import Op


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_input", [True, False])
def test_a_transposed_residual_is_copied_into_rows(device, is_input, monkeypatch):
    def model(x, y, gate, weight):
        x = (x if is_input else x.sin()) + gate * y
        return x, modulate(x, gate, gate) @ weight

    steps, forms, plan = [], [], Op.plan

    def spy(op, inputs, operands, form):
        steps.extend(each.stride(-1) for each in (*inputs, *operands))
        forms.append(form)
        return plan(op, inputs, operands, form)

    monkeypatch.setattr(Op, "plan", spy)
    x, y = (torch.randn(BATCH, WIDTH, TOKENS, device=device).mT for _ in range(2))
    check(model, x, y.contiguous(), torch.randn(BATCH, 1, WIDTH, device=device), projection(device))
    assert set(steps) == {1}
    assert any("Residual" in form for form in forms) != is_input  # an input is added in its copy


@pytest.mark.slow
def test_inductor_is_told_of_every_op_that_is_inserted():
    """In a process of its own, as Inductor remembers. A deep model would crash otherwise."""
    script = """
        import torch, torch.nn.functional as F
        from blocks import attend, heads, modulate
        from harness import run_compiled

        def model(x, weight, bias):
            mlp = F.gelu(F.linear(modulate(x, bias, x[:1]), weight[:32], bias), approximate="tanh")
            return torch.cat([attend(*[heads(x)] * 3), mlp], -1) @ weight

        inputs = [torch.randn(shape).bfloat16() for shape in ((2, 6, 32), (64, 32), (32,))]
        options = {"options": {"implicit_fallbacks": False}}
        print(*run_compiled(model, *inputs, compile_options=options).ops)
    """
    assert run_python(script).split() == ["adaln", "linear_gelu", "linear_cat"]
