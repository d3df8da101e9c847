"""Architectures that the recogniser was not written against."""

import pytest
import torch
from harness import relative_error
from more_models import KINDS, MODELS, build, expected_counts
from rewritten import rewritten

QUICK = ("prx", "gptj")


def cases():
    for name in MODELS:
        marks = [] if name in QUICK else [pytest.mark.slow]
        if name == "ace_step" and torch.__version__ < "2.13":
            marks.append(
                pytest.mark.xfail(reason="a graph break leaves its output head uncompiled")
            )
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(cases()))
@torch.no_grad()
def test_every_site_is_found_and_as_accurate_as_eager(name):
    model, inputs = build(name, torch.bfloat16)
    # Mochi indexes by a mask.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=name == "mochi"):
        result = rewritten(model, fullgraph=False, **inputs)
    counts = {kind: sum(row.kind == kind for row in result.rows) for kind in KINDS}
    assert counts == expected_counts(name), result.rows
    assert all(row.fused for row in result.rows if row.kind in ("norm_rope", "modulate"))
    assert not any(row.kind == "near_miss" for row in result.rows), result.reasons
    assert not any("__" in row.module for row in result.rows)  # Dynamo's way to a submodule
    eager = model(**inputs)[0]
    widened = {
        k: v.float() if getattr(v, "dtype", 0) == eager.dtype else v for k, v in inputs.items()
    }
    exact = model.float()(**widened)[0]
    assert relative_error(result.output[0], exact) <= 1.1 * relative_error(eager, exact)
