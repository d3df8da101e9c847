"""What `test_toy_fusion.py` runs in its copy of the package."""

import sys
from pathlib import Path

import torch
from harness import everywhere, ops_called, run_compiled
from host_rig import Rig
from launches import launches_of
from trained import step

import fx_fusion
from fx_fusion._forms import codec
from fx_fusion._fusions.squared_relu.form import SquaredRelu
from fx_fusion._fusions.squared_relu.op import functional


def model(x, weight):
    return (x @ weight).relu().square() @ weight


def train():
    return step(compiled, args)


device = sys.argv[1]
args = [(torch.randn(x, device=device) / 4).requires_grad_() for x in ((2, 7, 32), (32, 32))]

with torch.no_grad():
    report = fx_fusion.explain(lambda x, w: (model(x, w), model(x[0], w)), *args)
    assert report.counts["squared_relu"] == 2
    outcomes = [(row.in_place, row.reason) for row in report.sites]
    assert outcomes == [(True, None), (False, "it has no batch")], report
    with fx_fusion.config.patch(squared_relu=False):
        assert fx_fusion.explain(model, *args).sites[0].reason.endswith("squared_relu is off")
    inference = run_compiled(model, *args)
    assert inference.ops == ["squared_relu_"]
    torch.testing.assert_close(inference.output, model(*args))

with everywhere():
    compiled = torch.compile(model, backend="fx_fusion")
    torch.testing.assert_close(train(), step(model, args))
assert ops_called(train) == ["squared_relu", "squared_relu_backward"], ops_called(train)

if device == "cpu":  # where the kernels' own source runs on the host rig
    x = args[0].detach().requires_grad_()

    def by_the_op():
        return step(lambda x: functional(*codec.arguments(SquaredRelu(x))), [x])

    launches = launches_of(by_the_op)
    assert len(launches) == 2
    with Rig(Path.cwd(), launches).running():
        torch.testing.assert_close(by_the_op(), step(lambda x: x.relu().square(), [x]))
