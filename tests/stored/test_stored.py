"""What an earlier release stored still loads, and computes what it did."""

import sys
from pathlib import Path
from unittest import mock

import format_2
import pytest
import torch
from direct_on_cpu import direct_on_cpu
from harness import DEVICES, ops_called, relative_error
from stored_model import Model, inputs
from torch.export.passes import move_to_device_pass

from fx_fusion import ops
from fx_fusion._library.direct import Kernel

HERE = Path(__file__).parent
PROGRAM = HERE / "format_1.pt2"  # exported by 48a7a3c with torch 2.11


@pytest.mark.parametrize("device", DEVICES)
def test_an_exported_program_of_format_1(device):
    loaded, args = move_to_device_pass(torch.export.load(PROGRAM), device).module(), inputs()
    given = [each.to(device) for each in args]
    torch.testing.assert_close(loaded(*given), Model()(*args), check_device=False)
    assert ops_called(loaded, *given) == ["adaln", "adaln_", "norm_rope", "norm_rope_"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_exported_program_of_format_2(device):
    program = move_to_device_pass(torch.export.load(HERE / "format_2.pt2"), device)
    got = program.module()(*(each.to(device) for each in format_2.inputs()))
    want = torch.load(HERE / "format_2_results.pt")
    assert [each.dtype for each in got] == [each.dtype for each in want]
    for own, stored in zip(got, want, strict=True):
        tolerance = 1e-5 if device == "cpu" else 1e-3 if own.itemsize == 4 else 2e-2
        assert relative_error(own.cpu().float(), stored.float()) < tolerance


@pytest.mark.skipif(
    (torch.__version__ >= "2.12", sys.version_info[:2]) != (False, (3, 11)),
    reason="torch loads a function only into the versions that saved it",
)
def test_a_saved_function_of_format_2():
    with (HERE / "format_2.function").open("rb") as file, direct_on_cpu(), torch.no_grad():
        loaded = torch.compiler.load_compiled_function(file, f_globals=vars(format_2))
        loaded.disable_guard_check()  # they hold the number of threads
        for tokens in (5, 9):
            args = format_2.function_inputs(tokens)
            torch.testing.assert_close(loaded(*args), format_2.function(*args))
        with mock.patch.object(Kernel, "launch") as launch:
            loaded(*args)
    assert launch.call_count == 1


def test_a_program_with_an_in_place_adaln_and_no_other_result_loads(tmp_path):
    class InPlace(torch.nn.Module):
        def forward(self, x, scale):
            return ops.adaln_(x * 2, scale)

    args = inputs()[1:3]
    torch.export.save(torch.export.export(InPlace(), args), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    torch.testing.assert_close(loaded(*args), InPlace()(*args))
