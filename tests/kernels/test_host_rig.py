"""The host rig catches bugs that are planted in a copy of `csrc/`."""

import shutil

import pytest
from host_rig import Rig
from op_cases import CASES, launches_for
from workspace import Workspace

from fx_fusion._runtime.nvrtc import INCLUDE_DIR

pytestmark = pytest.mark.torch_independent

CASE = "adaln-plain"  # a row too wide for one warp, so that it needs a barrier
BUGS = {
    "overrun": ("row.words[kPointer]", "(row.words[kPointer] + 16)", "heap-buffer-overflow"),
    "misaligned": ("row.words[kPointer]", "(row.words[kPointer] + 2)", "misaligned address"),
    "skipped_block": ("blockIdx.x", "(blockIdx.x | 1)", "values are wrong"),
    "no_barrier": ("__syncthreads();", "", "a race"),
    "barrier_under_a_branch": (
        "__syncthreads();",
        "if (threadIdx.x < 32) __syncthreads();",
        "only part of a block",
    ),
    "shuffle_under_a_branch": (
        "__shfl_xor_sync(",
        "threadIdx.x % 2 ? 0.f : __shfl_xor_sync(",
        "only part of a warp",
    ),
}


@pytest.mark.parametrize(("right", "wrong", "symptom"), BUGS.values(), ids=BUGS)
def test_planted_bug_is_caught(tmp_path, right, wrong, symptom):
    headers = shutil.copytree(INCLUDE_DIR, tmp_path / "csrc")
    planted = [header for header in headers.rglob("*.cuh") if right in header.read_text()]
    assert planted, f"csrc/ no longer holds {right!r}: plant this bug in another way"
    for header in planted:
        header.write_text(header.read_text().replace(right, wrong))

    rig = Rig(tmp_path, launches_for([CASE]), headers)
    with rig.running(), pytest.raises(AssertionError, match=symptom):
        CASES[CASE](Workspace("cpu"))
