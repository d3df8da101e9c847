"""A fusion from outside the package, through the interface alone."""

import logging
from dataclasses import dataclass
from typing import ClassVar, Generic

import pytest
import torch
from blocks import TOKENS, WIDTH, check, projection

import fx_fusion
from fx_fusion._forms import Form, Input, T
from fx_fusion._fusions import FUSIONS
from fx_fusion._fusions.fusion import Fusion
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.site import Output, Site, Subject

aten = torch.ops.aten


@torch.library.custom_op("toy::squared_relu", mutates_args=[])
def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu().square().contiguous()


@torch.library.custom_op("toy::squared_relu_", mutates_args=["x"])
def squared_relu_(x: torch.Tensor) -> None:
    x.relu_().square_()


squared_relu.register_fake(lambda x: x.new_empty(x.shape))


@dataclass(frozen=True)
class SquaredRelu(Form, Generic[T]):
    x: Input[T]


class SquaredReluFusion(Fusion):
    flag = "squared_relu"
    twins: ClassVar = {torch.ops.toy.squared_relu.default: torch.ops.toy.squared_relu_.default}
    counted = ("squared_relu",)

    def find(self, scan):
        for node in scan.graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar):
            relu, exponent = node.args
            if nodes.op(relu) is aten.relu and exponent == 2:
                output = Output.reshaped(node, 0, nodes.shape(node))
                form, subject = SquaredRelu(View.whole(relu.args[0])), Subject.of(self.flag, node)
                yield Site(form, (output,), (subject,), core=frozenset({relu}))

    def why_not(self, site):
        return "it is a single row" if site.form.x.shape[0] == 1 else None

    def emit(self, sites, build):
        return [build.call(torch.ops.toy.squared_relu.default, build.tensor(sites[0].form.x))]


@pytest.fixture
def toy():
    FUSIONS.append(SquaredReluFusion())
    yield
    FUSIONS.pop()


def model(x, weight):
    return (x @ weight).relu().square() @ weight, (x[:1] @ weight).relu().square()


def inputs():
    return torch.randn(TOKENS, WIDTH), projection()


def test_it_is_found_reported_and_put_in_place(toy):
    report = fx_fusion.explain(model, *inputs())
    assert report.counts["squared_relu"] == 2
    assert [(row.fused, row.in_place, row.reason) for row in report.sites] == [
        (True, True, None),
        (False, False, "it is a single row"),
    ]
    assert check(model, *inputs()).code.count("torch.ops.toy.squared_relu_.default(") == 1
    assert torch.ops.toy.squared_relu.default in fx_fusion.inplace_map()


def test_it_has_a_flag(toy):
    with fx_fusion.config.patch(squared_relu=False):
        first, _ = fx_fusion.explain(model, *inputs()).sites
    assert first.reason == "fx_fusion.config.squared_relu is off"


def test_the_debug_log_says_why_a_candidate_was_given_up(caplog):
    with caplog.at_level(logging.DEBUG, "fx_fusion"):
        fx_fusion.explain(lambda x, _: x * x.abs().mean(-1, keepdim=True).rsqrt(), *inputs())
    assert "rsqrt is no statistic of a norm: what it sums are no squares" in caplog.messages
