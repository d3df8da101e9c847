"""When an op writes over its input, and what Inductor then generates around it."""

import pytest
import torch
import torch.nn.functional as F
from blocks import (
    BATCH,
    BLOCK_OPS,
    HEAD,
    HEADS,
    TOKENS,
    WIDTH,
    Block,
    attend,
    block_inputs,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
    steps,
    tables,
)
from harness import DEVICES, everywhere
from torch._inductor import compile_fx

from fx_fusion import _sources
from fx_fusion._compiler import ownership

pytestmark = pytest.mark.parametrize("device", DEVICES)

PARTINGS = {
    "split": lambda qkv: map(heads, qkv.split(WIDTH, -1)),
    "chunk": lambda qkv: map(heads, qkv.chunk(3, -1)),
    "unbind": lambda qkv: qkv.unflatten(-1, (3, HEADS, HEAD)).unbind(2),
    "slices": lambda qkv: (heads(qkv[..., at * WIDTH : (at + 1) * WIDTH]) for at in range(3)),
    "by_head": lambda qkv: qkv.unflatten(-1, (HEADS, 3 * HEAD)).chunk(3, -1),
}


def inputs(device, parts=1):
    return (
        torch.randn(BATCH, TOKENS, WIDTH, device=device),
        projection(device, parts),
        *tables(device),
    )


@pytest.mark.parametrize("parting", PARTINGS)
def test_packed_qkv_is_never_copied(device, parting):
    def model(x, weight, cos, sin):
        q, k, v = PARTINGS[parting](x @ weight)
        return attend(norm_rope(q, cos, sin), norm_rope(k, cos, sin), v)

    assert steps(check(model, *inputs(device, 3))) == ["alloc", "mm", "norm_rope_", "attention"]


def test_packed_qkv_is_never_copied_with_dynamic_shapes(device):
    def model(x, weight, cos, sin):
        q, k, v = PARTINGS["unbind"](x @ weight)
        return attend(norm_rope(q, cos, sin), norm_rope(k, cos, sin), v)

    x, weight, cos, sin = inputs(device, 3)
    for tensor, dim in ((x, 0), (x, 1), (cos, 0), (sin, 0)):
        torch._dynamo.mark_dynamic(tensor, dim)
    assert steps(check(model, x, weight, cos, sin)) == ["alloc", "mm", "norm_rope_", "attention"]


def test_separate_projections_are_never_copied(device):
    def model(x, weights, cos, sin):
        q, k, v = (heads(x @ weight) for weight in weights)
        return attend(norm_rope(q, cos, sin), norm_rope(k, cos, sin), v)

    x, _, cos, sin = inputs(device)
    found = steps(check(model, x, [projection(device) for _ in range(3)], cos, sin))
    assert sorted(found) == sorted(["alloc", "mm"] * 3 + ["norm_rope_", "attention"])


def test_graph_inputs_run_out_of_place_with_no_copy(device):
    def model(qkv, cos, sin):
        q, k, v = PARTINGS["chunk"](qkv)
        return attend(norm_rope(q, cos, sin), norm_rope(k, cos, sin), v)

    qkv = torch.randn(BATCH, TOKENS, 3 * WIDTH, device=device)
    assert steps(check(model, qkv, *tables(device))) == ["norm_rope", "attention"]


def test_a_tensor_that_is_read_elsewhere_runs_out_of_place_with_no_copy(device):
    def model(x, weight, cos, sin):
        q = heads(x @ weight)
        return attend(norm_rope(q, cos, sin), q, q)

    assert steps(check(model, *inputs(device))) == ["alloc", "mm", "norm_rope", "attention"]


def test_adaln_writes_over_the_matmul_and_not_over_the_residual(device):
    def model(x, weight, gate, scale, shift):
        x = x + gate * (x @ weight)
        return x, modulate(x, scale, shift)

    coefficients = torch.randn(3, BATCH, 1, WIDTH, device=device).unbind()
    assert steps(check(model, *inputs(device)[:2], *coefficients)) == ["alloc", "mm", "adaln_"]


def test_a_block_leaves_its_inputs_alone(device):
    block, args = Block().to(device), block_inputs(device)
    before = [tensor.clone() for tensor in (*args, *block.parameters())]
    assert check(block, *args).ops == BLOCK_OPS
    assert all(map(torch.equal, before, (*args, *block.parameters())))


def test_the_flag_turns_it_off(device):
    with everywhere(inplace=False):
        compiled = check(Block().to(device), *block_inputs(device))
    assert compiled.ops == ["adaln", "norm_rope", "adaln"]


def lazy_earlier_reader(x, weight, cos, sin):
    """Inductor computes `early` inside the last kernel, after the op."""
    q = heads(x @ weight)
    early = (q * 2).transpose(1, 2)
    return early + norm_rope(q, cos, sin).transpose(1, 2)


def earlier_cat(x, weight, cos, sin):
    """Inductor has the matmul write into the buffer of the cat."""
    q = x.flatten(0, 1) @ weight
    joined = torch.cat([q, x.flatten(0, 1) @ weight.T])
    rotated = norm_rope(q.view(BATCH, TOKENS, HEADS, HEAD), cos, sin)
    return joined @ weight[:, : rotated.shape[-1]] + rotated.sum((0, 1, 2))


@pytest.mark.parametrize("model", [lazy_earlier_reader, earlier_cat])
def test_an_earlier_reader_keeps_the_op_out_of_place(device, model, monkeypatch):
    assert check(model, *inputs(device)).ops == ["norm_rope"]

    # "No later reader" would not have been enough for a call through the dispatcher.
    torch._dynamo.reset()
    monkeypatch.setattr("fx_fusion._torch.lowering._DIRECT_DEVICES", ())
    monkeypatch.setattr(ownership, "_is_alone", lambda *_: True)
    monkeypatch.setattr(_sources, "digest", lambda: "without the rule")
    with pytest.raises(AssertionError, match="not close"):
        check(model, *inputs(device))


def _overlapping_inputs(y, cos, sin):
    q, k = heads(y[..., :WIDTH]), heads(y[..., HEAD : HEAD + WIDTH])
    return attend(norm_rope(q, cos, sin), norm_rope(k, sin, cos), heads(y[..., -WIDTH:]))


def _one_input_twice(y, cos, sin):
    q = heads(y[..., :WIDTH])
    return attend(norm_rope(q, cos, sin), norm_rope(q, sin, cos), heads(y[..., -WIDTH:]))


def _table_inside_the_input(y, cos, sin):
    q = heads(y[..., :WIDTH])
    return norm_rope(q, q[0, :, :1], sin).sum(1)


def _one_shared_element(y, cos, sin):
    return norm_rope(heads(y[..., :WIDTH]), cos, sin).sum(1) + y[-1, -1, WIDTH - 1]


def _as_strided_from_v(y, cos, sin):
    q, v = heads(y[..., :WIDTH]), y[..., -WIDTH:]
    return norm_rope(q, cos, sin).sum(1) + v.as_strided((HEAD,), (1,), 0)


def _v_leaves_the_graph(y, cos, sin):
    return norm_rope(heads(y[..., :WIDTH]), cos, sin).sum(1), y[..., -WIDTH:]


def _result_leaves_the_graph(y, cos, sin):
    return norm_rope(heads(y[..., :WIDTH]), cos, sin)


def _view_of_the_result_leaves_the_graph(y, cos, sin):
    return norm_rope(heads(y[..., :WIDTH]), cos, sin).transpose(1, 2)[1:]


def _result_is_reinterpreted(y, cos, sin):
    return torch.view_as_complex(norm_rope(heads(y[..., :WIDTH]), cos, sin).view(-1, 2)).abs()


def _result_leaves_the_graph_through_an_index_put(y, cos, sin):
    q = norm_rope(heads(y[..., :WIDTH]), cos, sin)
    return q.index_put((torch.arange(1, device=y.device),), cos[0, 0, 0])


def _read_as_another_dtype(y, cos, sin):
    """Counted in float32, these positions would lie behind the input."""
    upper_halves = y.view(torch.int16)[..., 2 * WIDTH + 1 : 3 * WIDTH : 2]
    return norm_rope(heads(y[..., WIDTH : 2 * WIDTH]), cos, sin).sum(1), upper_halves + 1


def _expanded_input(y, cos, sin):
    return norm_rope(heads(y[:, :1]).expand(-1, TOKENS, -1, -1) * 1, cos, sin).sum(1)


def _table_beside_the_input(y, cos, sin):
    return norm_rope(heads(y[..., :WIDTH]), y[..., None, -HEAD:], sin).sum(1)


def _interleaved_with_a_gate(y, cos, sin):
    q, gate, _ = y.unflatten(-1, (HEADS, 3 * HEAD)).chunk(3, -1)
    return norm_rope(q, cos, sin) * gate.sigmoid()


def _other_tokens_are_read(y, cos, sin):
    return norm_rope(heads(y[:, 2:]), cos[2:], sin[2:]).sum(1) + heads(y[:, :2]).sum(1)


def _whole_result_leaves_the_graph(y, cos, sin):
    return norm_rope(heads(y), cos, sin)


def _result_is_then_written(y, cos, sin):
    q = norm_rope(heads(y[..., :WIDTH]), cos, sin)
    q[:, torch.arange(2, device=y.device)] = heads(y[:, :2, -WIDTH:])
    return q.sum(1)


UNSAFE = [
    _overlapping_inputs,
    _one_input_twice,
    _table_inside_the_input,
    _one_shared_element,
    _as_strided_from_v,
    _v_leaves_the_graph,
    _view_of_the_result_leaves_the_graph,
    _result_is_reinterpreted,
    _result_leaves_the_graph_through_an_index_put,
    _read_as_another_dtype,
]
SAFE = [
    _table_beside_the_input,
    _interleaved_with_a_gate,
    _other_tokens_are_read,
    _whole_result_leaves_the_graph,
    _result_is_then_written,
]


def check_together(cases, device):
    """In one graph, as compiling is what takes the time."""

    def model(x, weights, tables):
        return [case(x @ w, *own) for case, w, own in zip(cases, weights, tables, strict=True)]

    weights, own = [projection(device, 3) for _ in cases], [tables(device) for _ in cases]
    return check(model, inputs(device)[0], weights, own)


def test_what_anything_else_can_see_is_not_written(device):
    assert check_together(UNSAFE, device).ops == ["norm_rope"] * len(UNSAFE)
    # Apart, because two results that leave a graph share a launch.
    assert check_together([_result_leaves_the_graph], device).ops == ["norm_rope"]


def test_a_part_that_nothing_else_can_see_is_written(device):
    assert check_together(SAFE, device).ops == ["norm_rope_"] * len(SAFE)


def test_a_broadcast_input_is_not_written(device):
    assert "norm_rope_" not in check_together([_expanded_input], device).ops


def test_results_leave_the_graph_with_eager_strides(device):
    def model(x, weights, cos, sin):
        orders = [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (2, 1, 0, 3), (0, 1, 3, 2)]
        results = []
        for order, weight in zip(orders, weights, strict=True):
            back = [order.index(dim) for dim in range(4)]
            q = heads(x @ weight).permute(order).contiguous().permute(back)
            results.append(norm_rope(q, cos.clone(), sin.clone()))
        scale = x[:, :1]
        return results, modulate(x.transpose(0, 1).contiguous().transpose(0, 1), scale, scale)

    x, _, cos, sin = inputs(device)
    assert check(model, x, [projection(device) for _ in range(5)], cos, sin).ops


def test_as_strided_sees_the_result_as_in_eager(device):
    def model(x, weight, cos, sin):
        q = heads(x @ weight)[:, :, :HEADS].transpose(1, 2)
        rotated = norm_rope(q, cos.transpose(0, 1), sin.transpose(0, 1))
        return rotated.as_strided((5, 7), (11, 3), 2) + 1

    assert check(model, *inputs(device, 3)).ops == ["norm_rope"]


def test_as_strided_sees_attention_as_in_eager(device):
    """Attention may lay out its result as Q is."""

    def model(q, k, v, cos, sin):
        q, k = (norm_rope(each, cos[:, 0], sin[:, 0]) for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v).as_strided((5, 7), (11, 3), 2) + 1

    qkv = [torch.randn(BATCH, HEADS, TOKENS, HEAD, device=device) for _ in range(3)]
    assert check(model, *qkv, *tables(device)).ops == ["norm_rope"]


def test_as_strided_inside_a_branch_sees_the_projection_as_in_eager(device):
    def model(x, weight, cos, sin):
        def past_its_end(v):
            return v.as_strided((5, 7), (37, 3), 2) + 1

        v, q, _ = (x @ weight).chunk(3, -1)
        total = norm_rope(heads(q), cos, sin).sum(1)
        return total, torch.cond(x.sum() > 0, past_its_end, lambda v: -past_its_end(v), (v,))

    assert check(model, *inputs(device, 3)).ops == ["norm_rope"]


def test_a_view_that_another_pass_has_put_behind_the_result(device):
    def reshapes_to_views(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.reshape.default):
            node.target = torch.ops.aten.view.default

    def model(x, weight, cos, sin):
        return norm_rope(heads((x @ weight)[..., :WIDTH]), cos, sin).flatten(1).sum(0)

    options = {"post_grad_custom_post_pass": reshapes_to_views}
    assert check(model, *inputs(device, 3), options=options).ops == ["norm_rope"]


def test_a_result_that_is_written_in_place_and_then_concatenated(device):
    def model(x, weight):
        x = x.flatten(0, 1)
        return torch.cat([modulate(x @ weight, x[:1], x[1:2]), x @ weight.T]) @ weight

    assert check(model, *inputs(device)[:2]).ops == ["adaln_"]


def test_graph_inputs_that_the_model_mutates(device):
    def model(x, weight, cos, sin, scaled, assigned, cache, position):
        scaled.mul_(2)
        first = norm_rope(scaled, cos, sin).sum(1)
        assigned.copy_(norm_rope(assigned, sin, cos))
        cache.index_copy_(1, position, norm_rope(heads(x @ weight), cos, sin))
        cos.add_(1)
        return first, cache.sum(1)

    mutated = [torch.randn(BATCH, count, HEADS, HEAD, device=device) for count in (6, 6, 9)]
    compiled = check(model, *inputs(device), *mutated, torch.arange(2, 8, device=device))
    assert {op.rstrip("_") for op in compiled.ops} == {"norm_rope"}


def test_inputs_that_alias_each_other(device):
    def model(x, other, cos, sin):
        other.mul_(2)
        return norm_rope(x, cos, sin)

    x = torch.randn(BATCH, TOKENS + 1, HEADS, HEAD, device=device)
    cos, sin, eager = *tables(device), x.clone()
    want = model(eager[:, 1:], eager[:, :-1], cos, sin)
    with everywhere(), torch.no_grad():
        got = torch.compile(model, backend="fx_fusion")(x[:, 1:], x[:, :-1], cos, sin)
    torch.testing.assert_close((got, x), (want, eager), rtol=1e-4, atol=1e-4)


def test_empty_streams(device):
    def model(text, image, weight, cos, sin):
        joined = torch.cat([heads(text @ weight), heads(image @ weight)], 1)
        return norm_rope(joined, cos, sin), norm_rope(heads(text @ weight), cos[:0], sin[:0])

    x, weight, cos, sin = inputs(device)
    assert check(model, x[:, :0], x, weight, cos, sin).ops


def test_unaligned_inputs_after_compiling_on_aligned_ones(device):
    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    def model(q, cos, sin, weight, x, scale, shift):
        return norm_rope(q, cos, sin, weight), modulate(x, scale, shift)

    args = [torch.randn(BATCH, TOKENS, HEADS, HEAD), *tables(), torch.randn(HEAD)]
    args += [torch.randn(BATCH, count, WIDTH) for count in (TOKENS, 1, 1)]
    args = [each.to(device) for each in args]
    compiled = torch.compile(model, backend="fx_fusion")
    with everywhere(strict=True):
        for at in (None, *range(len(args))):
            given = [shifted(x) if position == at else x for position, x in enumerate(args)]
            torch.testing.assert_close(compiled(*given), model(*args), rtol=1e-4, atol=1e-4)


def test_a_pass_behind_all_of_ours_gives_the_input_another_reader(device, monkeypatch):
    def model(x, cos, sin, weight):
        return norm_rope(heads(x @ weight), cos, sin), (x @ weight).sin()

    def with_one_matmul(module, is_inference):
        stock(module, is_inference)
        first, second = module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.mm.default
        )
        second.replace_all_uses_with(first)
        module.graph.erase_node(second)

    stock = compile_fx._recursive_post_grad_passes
    args = torch.randn(BATCH, TOKENS, WIDTH, device=device), *tables(device), projection(device)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert check(model, *args).ops == ["norm_rope_"]
        torch._dynamo.reset()
        monkeypatch.setattr(compile_fx, "_recursive_post_grad_passes", with_one_matmul)
        assert check(model, *args).ops == ["norm_rope"]
