"""On a card where it is not known to pay, the GELU epilogue is timed once."""

import pytest
import torch
import torch.nn.functional as F

import fx_fusion
from fx_fusion._fusions import timing
from fx_fusion._fusions.linear_gelu import timing as gelu_timing


@pytest.fixture
def on_another_card(monkeypatch, tmp_path):
    monkeypatch.setenv("FX_FUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gelu_timing, "_needs_timing", lambda device: True)


def row(device="cpu", rows=6):
    def model(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh") @ weight

    shapes = (rows, 32), (64, 32), (64,)
    inputs = [torch.ones(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    (found,) = fx_fusion.explain(model, *inputs).sites
    return found


@pytest.mark.parametrize(("times", "pays"), [((1.0, 2.0), True), ((2.0, 1.0), False)])
def test_the_verdict_is_followed_and_kept(on_another_card, monkeypatch, times, pays):
    timed = []
    monkeypatch.setattr(timing, "_measure", lambda *case: timed.append(case[2:]) or [*times])
    first = row()
    timing._kept.cache_clear()  # as in another process
    rows = [first, row(), row(rows=7)]
    assert [each.fused for each in rows] == [pays] * 3
    assert pays or "is slower" in rows[0].reason
    assert timed == [(torch.bfloat16, (count, 32, 64), True) for count in (6, 7)]


def test_deterministic_mode_times_nothing(on_another_card, monkeypatch):
    monkeypatch.delattr(timing, "_measure")
    with torch._inductor.config.patch(deterministic=True):
        assert "deterministic" in row().reason


@pytest.mark.gpu
def test_only_hopper_needs_no_timing(monkeypatch):
    for arch in (89, 90):
        monkeypatch.setattr(gelu_timing.nvrtc, "arch_of", lambda device, arch=arch: arch)
        assert gelu_timing._needs_timing(torch.device("cuda", 0)) == (arch == 89)


@pytest.mark.gpu
def test_real_timing_leaves_the_random_numbers_alone(on_another_card, tmp_path):
    before = torch.cuda.get_rng_state()
    found = row("cuda", rows=4096)
    assert found.fused or "was timed" in found.reason
    assert len(list(tmp_path.iterdir())) == 1
    assert torch.equal(torch.cuda.get_rng_state(), before)
