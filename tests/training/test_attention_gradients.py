"""cuDNN's attention gets its gradient with the strides that stock Inductor gives it."""

import pytest
import torch
import torch.nn.functional as F
from harness import everywhere, relative_error
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from trained import step

from fx_fusion._compiler.attention_gradients import close_gaps


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_attention_whose_gradient_is_a_slice_of_a_fused_sum(batch):
    """As in FLUX, a plain block and a parallel one have the same layouts of Q, K and V."""

    def attend(q):
        return F.scaled_dot_product_attention(*[q.unflatten(2, (2, 64)).transpose(1, 2)] * 3)

    def model(x, base, down, up):
        x = attend(x).transpose(1, 2).flatten(2) @ base[:128]
        x = torch.cat([attend(x).transpose(1, 2).flatten(2), x.sin()], 2)
        return x @ base + x @ down @ up

    shapes = (batch, 136, 128), (256, 128), (256, 8), (8, 128)
    args = [(torch.randn(*x, device="cuda") / 8).bfloat16().requires_grad_() for x in shapes]
    with everywhere(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = step(torch.compile(model, backend="fx_fusion", dynamic=False), args)
    want = step(model, [x.detach().double().requires_grad_() for x in args])
    assert relative_error(got[1][0], want[1][0]) < 0.02


@pytest.mark.parametrize(
    ("sliced", "is_summed", "copies"), [(2, True, 1), (1, True, 0), (2, False, 0)]
)
def test_only_gaps_that_stock_inductor_closes_are_closed(sliced, is_summed, copies):
    attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

    def gradient(x, weight):
        count = 1 + is_summed
        total = torch.ops.fx_fusion.linear_sum(
            None, [x] * count, [weight] * count, [1] * count, False
        )
        return total.view(1, -1, 4, 8).narrow(sliced, 0, 2).permute(0, 2, 1, 3)

    graph = make_fx(gradient, tracing_mode="symbolic")(torch.ones(6, 5), torch.ones(5, 32)).graph
    with graph.inserting_before(graph.output_node()):
        call = graph.call_function(attention_backward, graph.output_node().args)
    with V.set_fake_mode(call.args[0].meta["val"].fake_mode):
        close_gaps(graph)
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)) == copies
    assert call.args[0].meta["val"].transpose(1, 2).is_contiguous() == (sliced == 1 or is_summed)
