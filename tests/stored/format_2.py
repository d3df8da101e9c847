"""What the files of format 2 hold. 213d880 wrote them, with torch 2.11 and Python 3.11:

python format_2.py FOLDER
"""

import sys
from pathlib import Path

import torch

import fx_fusion  # noqa: F401  (defines the ops)

ops = torch.ops.fx_fusion

_STEPS = "(Operation('at_least', value=1e-06), Operation('over', value=448.0))"
_SINK = f"Sink(Codes(float8_e4m3fn, steps={_STEPS}, saturate=True), (Scale({_STEPS}, float32),))"
_ROW = "Coefficient((row,))"
_NORM = f"NormBackward(Norm('rms', 1e-06, weight={_ROW}), weight_gradient=Gradient(None, sums=1))"
ACTIVATION = (
    f"x, y, row -> Activation((Columns(x, function='silu', other=y, source=Source(({_ROW},))),), "
    f"float32, sink={_SINK})"
)
ADALN = (
    "x, y, row, mask -> AdaLN((Rows(x, Norm('layer', 1e-06), (Modulation(Coefficient(("
    "Choice(mask, row, y),), constant=1.0)),), "
    f"residual=Residual(y, earlier=(Addend(y, gates=({_ROW},)),))),), "
    f"(float32,), residual_dtype=float32, sinks=({_SINK},))"
)
NORM_ROPE_BACKWARD = (
    f"g, x, row, table -> NormRopeBackward((HeadsBackward(g, Gradient(0), x=x, norm={_NORM}, "
    "rotation=Rotation(table, table, interleaved=True)),), run=4)"
)
ADALN_BACKWARD = (
    f"g, passed, x, row -> AdaLNBackward((RowsBackward((ModulationBackward(g, scale={_ROW}),), "
    f"Gradient(0), total=x, norm={_NORM}, passed=passed, branch=BranchBackward(Gradient(2), x=x, "
    f"gate={_ROW}), adds_branch=True),), run=2)"
)
ACTIVATION_BACKWARD = (
    "g, x -> ActivationBackward((ColumnsBackward(g, Gradient(0, sums=1), x, 'gelu_tanh'),), run=3)"
)
SUM_RUNS = "x -> SumRuns((Runs(x, dtype=bfloat16),))"


class Model(torch.nn.Module):
    def forward(self, x, y, row, mask, table, weight):
        rows, total = x.flatten(0, 1), y.flatten(0, 1) * 2
        ops.linear_sum_(total, [rows], [weight], [0.5], False)
        heads = [each[:, :, None] for each in (x, y)]
        return [
            *ops.activation([x], [y, row], ACTIVATION),
            *ops.adaln([x], [y, row, mask], ADALN),
            *ops.norm_rope_backward(heads[:1], [heads[1], row, table], NORM_ROPE_BACKWARD),
            *ops.adaln_backward([x, y], [y, row], ADALN_BACKWARD),
            *ops.activation_backward([x], [y], ACTIVATION_BACKWARD),
            *ops.activation_backward_([written := x * 2], [y], ACTIVATION_BACKWARD),
            *ops.sum_runs([x], [], SUM_RUNS),
            ops.linear_sum(row, [rows, total], [weight, weight], [1.0, 2.0], True),
            ops.linear_cat(row, list(rows.chunk(2, 1)), weight),
            ops.linear_gelu(row, rows, weight / 8),
            ops.joined_rows([rows, total]),
            written,
        ]


def inputs():
    draw = torch.Generator().manual_seed(0)
    shapes = (2, 5, 16), (2, 5, 16), (16,), (2, 5, 1), (5, 1, 8, 1), (16, 16)
    x, y, row, mask, table, weight = (torch.randn(each, generator=draw) for each in shapes)
    return x, y, row, mask > 0, table, weight


def function(x, y, row):
    """Only our kernels compute, so the saved function needs no C++ of Inductor's."""
    total = x + y
    return total, torch.nn.functional.layer_norm(total, (16,)) * (1 + row) + row


def function_inputs(tokens):
    return tuple(torch.randn(2, count, 16) for count in (tokens, tokens, 1))


def save(folder):
    from direct_on_cpu import direct_on_cpu
    from harness import everywhere

    program = torch.export.export(Model(), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "format_2.pt2")
    torch.save(Model()(*inputs()), folder / "format_2_results.pt")

    args = function_inputs(tokens=5)
    for x in args[:2]:
        torch._dynamo.mark_dynamic(x, 1)
    saving = torch._dynamo.config.patch(enable_aot_compile=True)
    with everywhere(), direct_on_cpu(), saving, torch.no_grad():
        compiled = torch.compile(function, backend="fx_fusion", fullgraph=True)
        compiled.aot_compile((args, {})).save_compiled_function(str(folder / "format_2.function"))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
