"""Random equivalent spellings must fuse. With one step corrupted, they must keep eager's answer.

Set FX_FUSION_EXAMPLES for a longer run.
"""

import functools
import os

import torch
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from rewritten import rewritten

EXAMPLES = int(os.environ.get("FX_FUSION_EXAMPLES", "10"))
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)

CORRUPTIONS = [
    "(-{})", "(2 * {})", "({} + 1)", "{}.abs()", "{}.square()", "(1 / ({}.abs() + 1))",
    "{}.flip(-1)", "{}.flip(1)", "{}.roll(1, -1)", "{}.roll(1, 2)", "{}[:1]", "{}[:, :1]",
    "{}[..., :1]", "{}.transpose(1, 2)", "{}.transpose(0, 1)", "{}.transpose(0, 2)", "swap({})",
    "{}.bfloat16()[None].float()[0]",
]  # fmt: skip
DISGUISES = ["{}"] * 6 + [
    "{}.clone()",
    "{}[None][0]",
    "{}.mT.contiguous().mT",
    "{}.double().float()",
]


class Program:
    """Source text in which `name = one of several spellings`, a line at a time."""

    def __init__(self, draw):
        self.draw, self.lines = draw, []

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def let(self, name, *spellings):
        self.lines.append((name, self.pick(*DISGUISES).format(f"({self.pick(*spellings)})")))

    def corrupt(self):
        at = self.pick(*range(len(self.lines)))
        name, text = self.lines[at]
        self.lines[at] = name, self.pick(*CORRUPTIONS).format(f"({text})")

    def source(self, result):
        body = "".join(f"    {name} = {text}\n" for name, text in self.lines)
        return f"def function(x, y, w, p, q, g):\n{body}    return {result}\n"


def write_norm(program):
    let = program.let
    if program.pick(True, False):
        let("mean", "x.mean(-1, keepdim=True)", "x.sum(3, keepdim=True) / x.shape[-1]")
        let("x", "x - mean", "torch.sub(x, mean)")
    let("squares", "x * x", "x.pow(2)", "x.square()")
    let("v", "squares.mean(-1, True)", "squares.mean(3)[..., None]", "squares.sum(-1, True) / D")
    let("v", "v + 0.25", "0.25 + v")
    if program.pick(True, False):
        let("r", "v.rsqrt()", "v ** -0.5", "1 / v.sqrt()", "v.sqrt().reciprocal()")
        let("n", "x * r", "r * x", "x * r * w", "w * x * r", "x * (r * w)", "x * r * (1 + w)")
    else:
        let("r", "v.sqrt()", "v ** 0.5")
        let("n", "x / r", "x / r * w", "(w * x) / r")


def write_norm_rope(program):
    let = program.let
    write_norm(program)
    if program.pick(True, False):
        join = "torch.cat([{}, {}], -1)"
        let("a", "n[..., : D // 2]", "n.chunk(2, -1)[0]", "n.unflatten(-1, (2, -1))[..., 0, :]")
        let("b", "n[..., D // 2 :]", "n.split(D // 2, 3)[1]", "n[..., -D // 2 :]")
    else:
        join = "torch.stack([{}, {}], -1).flatten(-2)"
        let("a", "n[..., ::2]", "n.unflatten(-1, (-1, 2))[..., 0]")
        let("b", "n[..., 1::2]", "n.unflatten(-1, (-1, 2)).unbind(-1)[1]")
    if program.pick(True, False):
        let("partner", join.format("-b", "a"), join.format("b", "-a"), join.format("b * -1", "a"))
        let("first", "n * p", "p * n")
        let("out", "first + partner * q", "q * partner + first", "first.addcmul(partner, q)")
    else:
        let("c", "p[..., : D // 2]", "p[..., 1::2]")
        let("s", "q[..., D // 2 :]", "q[..., ::2]")
        let("first", "a * c - b * s", "-s * b + c * a", "(a * c).addcmul(b, s, value=-1)")
        let("second", "a * s + b * c", "c * b + s * a", "b * c - a * -s")
        let("out", join.format("first", "second"))
    return "out", {"norm_rope": 1}


def write_adaln(program):
    let = program.let
    has_residual = program.pick(True, False)
    if has_residual:
        let("branch", "y", "g * y", "y * g.tanh()", "y * (g + w)")
        let("total", "x + branch", "branch + x", "(x + branch).clamp(-2, 2)")
        let("x", "total")
    write_norm(program)
    let("scale", "1 + p", "p + 1.0", "1 + (p + w)")
    let("out", "n * scale + q", "q + scale * n", "q.addcmul(n, scale)", "n * scale")
    return "out, total" if has_residual else "out", {"modulate": 1}


@st.composite
def programs(draw, corrupted):
    program = Program(draw)
    result, sites = program.pick(write_norm_rope, write_adaln)(program)
    if corrupted:
        program.corrupt()
    # A corruption needs axes that can stand in for each other.
    shape = (4, 4, 4, 4) if corrupted else program.pick((2, 5, 3, 8), (1, 7, 1, 6), (4, 4, 4, 4))
    table = program.pick((1, shape[1], 1, shape[3]), (*shape[:2], 1, shape[3]))
    return program.source(result), (shape, shape, shape[-1:], table, table, table), sites


def swap(x):
    return x.transpose(1, 3) if x.shape[-1] == 4 else x


def load(source, shapes):
    scope = {"torch": torch, "D": shapes[0][-1], "swap": swap, "__name__": __name__}
    exec(source, scope)
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return scope["function"], [random(shape) for shape in shapes]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


@seeded
@given(programs(corrupted=False))
def test_equivalent_spellings_fuse(program):
    source, shapes, sites = program
    function, inputs = load(source, shapes)
    result = rewritten(function, *inputs)
    assert_same(result.output, function(*inputs))
    assert (result.fused, result.reasons) == (sites, [])


@seeded
@given(programs(corrupted=True))
def test_corrupted_spellings_keep_eagers_answer(program):
    function, inputs = load(*program[:2])
    try:
        want = function(*inputs)
    except (RuntimeError, IndexError):
        reject()  # the corruption broke the shapes
    assert_same(rewritten(function, *inputs).output, want)
