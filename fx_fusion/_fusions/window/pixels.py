"""What both ops do with pixels and chains: their checks, references and C++ types."""

import operator
from collections.abc import Sequence

from torch import Tensor

from fx_fusion._forms.common import Choice
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._fusions.window.form import PixelOp, Pixels
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided

_OPERATIONS = {
    "plus": operator.add,
    "minus": operator.sub,
    "times": operator.mul,
    "over": operator.truediv,
}


def check(pixels: Pixels[Strided]) -> None:
    x = pixels.x
    require(len(x.shape) == 5, x.name, "5 dimensions", list(x.shape))
    checks.check_input(x, None, x.shape)
    checks.check_width(x.name, x.shape[-1])
    checks.check_dtype("kept", pixels.kept or x.dtype, ACTIVATION_DTYPES)
    check_chain(pixels.chain, x.shape)


def check_chain(chain: Sequence[PixelOp[Strided]], shape: Sequence[int]) -> None:
    *rows, channels = shape
    for link in chain:
        group, terms = link.group, link.operand.terms
        require(group > 0 and channels % group == 0, "group", f"a divisor of {channels}", group)
        if terms:
            checks.check_coefficient(link.operand, (*rows, channels // group))
        has_a_choice = any(isinstance(term, Choice) for term in terms)
        require(group == 1 or not has_a_choice, "group", "1 for a choice", group)


def kept(pixels: Pixels[Strided]) -> list[tuple[Result, list[Strided]]]:
    return [(Result.dense(pixels.x.shape, pixels.kept), [])] if pixels.kept else []


def read(pixels: Pixels[Tensor]) -> Tensor:
    x = through(pixels.chain, pixels.x.float())
    return x.to(pixels.kept).float() if pixels.kept else x


def through(chain: Sequence[PixelOp[Tensor]], x: Tensor) -> Tensor:
    for link in chain:
        other = reference.evaluate(link.operand) if link.operand.terms else link.operand.constant
        if isinstance(other, Tensor) and other.dim() and other.shape[-1] > 1:
            other = other.repeat_interleave(link.group, -1)
        x = _OPERATIONS[link.kind](x, other)
    return x


def source_type(program: Program, pixels: Pixels[Strided]) -> str:
    # The alignment of channels that lie apart does not matter, and follows the picture's size.
    x = pixels.x
    loaded = program.activation(x) if has_rows(x) else program.scalars(x, varies=True)
    return template("Chained", loaded, chain_type(program, pixels.chain))


def chain_type(program: Program, chain: Sequence[PixelOp[Strided]]) -> str:
    links = (
        template("Link", f"LinkKind::{link.kind}", program.coefficient(link.operand, link.group))
        for link in chain
    )
    return template("Chain", *links)


def has_rows(x: Strided) -> bool:
    """Whether its channels are adjacent."""
    return x.strides[-1] == 1 or x.shape[-1] == 1
