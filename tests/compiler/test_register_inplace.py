"""A user's own op in the in-place map."""

import pytest
import torch
from blocks import check, steps
from harness import DEVICES
from torch import Tensor

import fx_fusion
from fx_fusion._compiler import inplace


@torch.library.custom_op("users::shift", mutates_args=())
def shift(x: Tensor, by: float = 1.0) -> Tensor:
    return (x + by).contiguous()


@torch.library.custom_op("users::shift_", mutates_args=["x"])
def shift_(x: Tensor, by: float = 1.0) -> None:
    x.add_(by)


@torch.library.custom_op("users::shift_further_", mutates_args=["x"])
def shift_further_(x: Tensor, by: float = 2.0) -> None:
    x.add_(by)


shift.register_fake(lambda x, by=1.0: x.new_empty(x.shape))


def _sum_and_total(x, y, *, scale):
    return (x + scale * y).contiguous(), x.sum(-1)


def _sum_and_total_(x, y, *, scale):
    total = x.sum(-1)
    y.mul_(scale).add_(x)
    return total


LIBRARY = torch.library.Library("users", "FRAGMENT")
LIBRARY.define("mix(Tensor x, Tensor y, *, float scale) -> (Tensor, Tensor)")
LIBRARY.define("mix_(Tensor x, Tensor(a!) y, *, float scale) -> Tensor")
LIBRARY.impl("mix", _sum_and_total, "CompositeExplicitAutograd")
LIBRARY.impl("mix_", _sum_and_total_, "CompositeExplicitAutograd")
users, aten = torch.ops.users, torch.ops.aten


@pytest.fixture(autouse=True)
def _own_map(monkeypatch):
    monkeypatch.setattr(inplace, "_REGISTERED", dict(inplace._REGISTERED))


def test_the_map_is_read_only_and_holds_our_ops():
    ours, twins = torch.ops.fx_fusion, fx_fusion.inplace_map()
    assert dict(twins) == {
        ours.norm_rope.default: ours.norm_rope_.default,
        ours.adaln.default: ours.adaln_.default,
        ours.linear_sum.default: ours.linear_sum_.default,
        ours.activation_backward.default: ours.activation_backward_.default,
        ours.attention_merge.default: ours.attention_merge_.default,
    }
    with pytest.raises(TypeError):
        twins[aten.relu.default] = aten.relu_.default


@pytest.mark.parametrize("device", DEVICES)
def test_a_custom_op_goes_in_place_where_that_is_safe(device):
    def model(x):
        kept = x @ x.T
        return shift(shift(x @ x), 3.0), shift(x), shift(kept), kept

    x = torch.randn(8, 8, device=device)
    assert "shift_" not in steps(check(model, x))

    torch._dynamo.reset()  # but the cache stays warm
    fx_fusion.register_inplace(shift, shift_)
    found = steps(check(model, x))
    assert sorted(found) == sorted(["alloc", "mm", "shift", "shift_"] * 2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_twin_may_write_a_later_argument_and_return_the_other_results(device):
    def model(x):
        product = x @ x.T
        return *users.mix(x, x @ x, scale=2.0), *users.mix(product, product, scale=3.0)

    fx_fusion.register_inplace(users.mix, users.mix_.default)
    found = steps(check(model, torch.randn(8, 8, device=device)))
    assert sorted(step for step in found if step != "alloc") == ["mix", "mix_", "mm", "mm"]
    assert found.count("alloc") <= 2  # one for each matmul, unless the second reuses the first's


def test_a_result_that_leaves_the_graph_owns_its_memory_after_a_chain_of_twins():
    def model(x):
        return shift(shift((x @ x)[4:]))

    fx_fusion.register_inplace(shift, shift_)
    result = check(model, torch.randn(8, 8)).output
    assert (result.storage_offset(), result.untyped_storage().nbytes()) == (0, 4 * 8 * 4)


@pytest.mark.parametrize(
    ("functional", "twin", "error", "message"),
    [
        (torch.relu, shift_, TypeError, "functional: expected an op such as"),
        (shift, "users::shift_", TypeError, "inplace: expected an op such as"),
        (aten.add, shift_, TypeError, "functional: expected an op such as"),
        (shift_, shift, ValueError, "functional: expected an op that only returns new tensors"),
        (aten.t.default, shift_, ValueError, "only returns new tensors"),
        (shift, shift, ValueError, "inplace: expected an op that mutates an argument"),
        (aten.relu.default, aten.relu_.default, ValueError, "does not return it"),
        (shift, users.mix_, ValueError, "inplace: expected the arguments of users::shift"),
        (shift, shift_further_, ValueError, "inplace: expected the arguments of users::shift"),
    ],
)
def test_a_wrong_pair_is_refused(functional, twin, error, message):
    before = dict(fx_fusion.inplace_map())
    with pytest.raises(error, match=message):
        fx_fusion.register_inplace(functional, twin)
    assert fx_fusion.inplace_map() == before
