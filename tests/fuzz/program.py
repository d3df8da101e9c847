"""A random program, as Python source, and the way that it is to be compiled and called."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import vocabulary


class Call(NamedTuple):
    """What differs from one call of a program to the next."""

    tokens: int
    kept: int  # by a mask
    flag: bool  # of a branch


FIRST, MORE_TOKENS, OTHER_DATA = CALLS = Call(7, 3, True), Call(11, 3, False), Call(7, 5, False)


@dataclass(frozen=True)
class Mode:
    """What the programs of one graph have in common."""

    sizes: Literal["static", "marked", "dynamic"] = "static"
    sites: bool = True
    gradients: bool = False
    masks: bool = False

    @property
    def calls(self):
        return (FIRST, OTHER_DATA) if self.sizes == "static" else CALLS


@dataclass(frozen=True)
class Program:
    name: str
    mode: Mode
    inputs: tuple[tuple[str, str], ...]  # each name, and the expression that draws it
    statements: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def source(self):
        lines = [
            f"def {self.name}({', '.join(name for name, _ in self.inputs)}):  # {self.mode}",
            *(f"    {statement}" for statement in self.statements),
            f"    return [{', '.join(self.outputs)}]",
            "",
            "def inputs(draw, tokens, kept, flag):",
            "    return [",
            *(f"        {expression},  # {name}" for name, expression in self.inputs),
            "    ]",
        ]
        return "\n".join(lines) + "\n"

    def define(self):
        """The function, and the one that makes its arguments."""
        scope, source, file = new_scope(), self.source, f"<{self.name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), scope)
        return scope[self.name], scope["inputs"]

    def without_unused_inputs(self):
        used = names_in(*self.statements, *self.outputs)
        return replace(self, inputs=tuple(each for each in self.inputs if each[0] in used))


def new_scope():
    return {name: value for name, value in vars(vocabulary).items() if not name.startswith("_")}


def names_in_order(code):
    """Inputs are x0, x1, ..., and other tensors t0, t1, ..."""
    return re.findall(r"\b[xt]\d+\b", code)


def names_in(*code):
    return set(names_in_order(" ".join(code)))


def split_assignment(statement):
    """The names that a statement defines, and the rest of it. A write defines none."""
    found = re.fullmatch(r"(t\d+(?:, t\d+)*) = (.*)", statement)
    return (found[1].split(", "), found[2]) if found else ([], statement)
