"""The model behind the stored program. `python stored_model.py FILE` exports it."""

import sys

import torch

from fx_fusion import ops


class Model(torch.nn.Module):
    def forward(self, x, y, scale, cos, sin):
        x, out = ops.adaln(y, (scale, scale), scale, residual=x, gate=scale, clamp=3.0)
        _, out = ops.adaln_(out, scale, norm="rms", weight=scale[0, 0], residual=y)
        q, k = (each.unflatten(-1, (2, 8)) for each in (x, out))
        q, k = ops.norm_rope(q, k, rope=(cos, sin), q_weight=cos[0], boundary=2)
        ops.norm_rope_(k, rope=(sin, cos), interleaved=False, norm="across_heads")
        return q, k


def inputs():
    shapes = (2, 5, 16), (2, 5, 16), (2, 1, 16), (5, 8), (5, 8)
    return tuple(torch.randn(shape) for shape in shapes)


if __name__ == "__main__":
    program = torch.export.export(Model(), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, sys.argv[1])
