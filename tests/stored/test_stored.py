"""What an earlier release stored still loads, and computes what it did."""

from pathlib import Path

import pytest
import torch
from harness import DEVICES, ops_called
from stored_model import Model, inputs
from torch.export.passes import move_to_device_pass

PROGRAM = Path(__file__).with_name("format_1.pt2")  # exported by 48a7a3c with torch 2.11


@pytest.mark.parametrize("device", DEVICES)
def test_an_exported_program_of_format_1(device):
    loaded, args = move_to_device_pass(torch.export.load(PROGRAM), device).module(), inputs()
    given = [each.to(device) for each in args]
    torch.testing.assert_close(loaded(*given), Model()(*args), check_device=False)
    assert ops_called(loaded, *given) == ["adaln", "adaln_", "norm_rope", "norm_rope_"]
