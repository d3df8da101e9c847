"""What an earlier release stored still loads, and computes what it did."""

from pathlib import Path

import pytest
import torch
from harness import DEVICES, ops_called
from stored_model import Model, inputs
from torch.export.passes import move_to_device_pass

from fx_fusion import ops

PROGRAM = Path(__file__).with_name("format_1.pt2")  # exported by 48a7a3c with torch 2.11


@pytest.mark.parametrize("device", DEVICES)
def test_an_exported_program_of_format_1(device):
    loaded, args = move_to_device_pass(torch.export.load(PROGRAM), device).module(), inputs()
    given = [each.to(device) for each in args]
    torch.testing.assert_close(loaded(*given), Model()(*args), check_device=False)
    assert ops_called(loaded, *given) == ["adaln", "adaln_", "norm_rope", "norm_rope_"]


def test_a_program_with_an_in_place_adaln_and_no_other_result_loads(tmp_path):
    class InPlace(torch.nn.Module):
        def forward(self, x, scale):
            return ops.adaln_(x * 2, scale)

    args = inputs()[1:3]
    torch.export.save(torch.export.export(InPlace(), args), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    torch.testing.assert_close(loaded(*args), InPlace()(*args))
