"""Seeded random mixtures of the cases' options on the host rig, for what no list thought of."""

import random

import cases_adaln
import cases_norm_rope
import pytest
from host_rig import Rig
from launches import launches_of
from torch import bfloat16, complex64, float16, float32, float64
from workspace import Workspace

pytestmark = [pytest.mark.torch_independent, pytest.mark.slow]

DTYPES = [bfloat16, float16, float32]
LAYOUTS = ["dense"] * 4 + ["ringed", "shifted", "shifted_by_2", "odd_rows", "stepped", "transposed"]


def random_norm_rope(pick):
    width = pick([2, 4, 8, 12, 24, 34, 40, 64, 66, 72, 80, 96, 128, 160, 256, 264, 384, 528, 1024])
    heads = [pick([1, 2, 3, 5, 8, 9, 17, 24, 31]) for _ in range(pick([1, 2]))]
    return cases_norm_rope.case(
        dtype=pick(DTYPES),
        batch=pick([1, 2, 3]),
        tokens=pick([(1,), (3,), (2, 1)]),
        heads=heads,
        width=width,
        norm=pick(["head", "across_heads", None]),
        weight=pick(["D", "H,D", None]),
        weight_dtype=pick(DTYPES),
        table=pick(["S", "BS"] + ["BSH", "1SH"] * (len(set(heads)) == 1)),
        table_dtype=pick([*DTYPES, float64, complex64]),
        half_width=pick([False, True]),
        interleaved=pick([False, True]),
        rotary=pick([width, pick(range(2, width + 1, 2)), max(2, width // 8 * 2)]),
        layout=pick(["bshd", "bhsd"]),
        in_place=pick([False, True]),
        lay={name: pick(LAYOUTS) for name in ("x", "weight", "cos", "sin")},
    )


def random_adaln(pick):
    rows = [pick([1, 2, 3]) for _ in range(pick([1, 2, 3]))]
    optional = ["scale", "shift", "weight", "bias", "residual gate", "second_scale"]
    operands = ["scale", "shift", "weight", "gate", "table"]
    given = " ".join(name for name in optional if pick([False, True]))
    return cases_adaln.case(
        dtype=pick(DTYPES),
        rows=rows,
        per=[pick([1, size]) for size in rows],
        width=pick([1, 2, 4, 8, 8]) * pick(range(1, pick([40, 200, 1200]))),
        given=given,
        table=pick([False, True]),
        norm=pick(["layer", "rms"]),
        sandwich="gate" in given and pick([False, True]),
        dtypes={name: pick([*DTYPES, float64]) for name in operands},
        in_place=pick([False, True]),
        lay={name: pick(LAYOUTS) for name in ("x", "residual", *operands)},
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("draw", [random_norm_rope, random_adaln])
def test_random_cases(tmp_path, draw, seed):
    pick = random.Random(seed).choice
    cases = [draw(pick) for _ in range(30)]
    launches = launches_of(lambda: [case(Workspace("cpu", checking=False)) for case in cases])
    with Rig(tmp_path, launches).running():
        for case in cases:
            print(case.keywords)  # the last one shown is the one that failed
            case(Workspace("cpu"))
