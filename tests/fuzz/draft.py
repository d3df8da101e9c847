"""A program while it is being written.

Each statement runs in eager as it is added, once for each of `CALLS`. So no rule needs to know
what torch allows, or to work out a shape, a stride or an alias.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch
import vocabulary
from program import (
    CALLS,
    FIRST,
    MORE_TOKENS,
    Program,
    names_in,
    names_in_order,
    new_scope,
    split_assignment,
)

DTYPE_NAMES = {
    dtype: name for name, dtype in vars(vocabulary).items() if isinstance(dtype, torch.dtype)
}
# A wrong element must stand out against the rounding of the largest one.
_LARGEST_VALUE = 40
_MOST_ELEMENTS = 2**14


class Unfit(Exception):
    """The rule does not apply to the tensors that it picked."""


def require(holds):
    if not holds:
        raise Unfit


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the program. It formats as its name."""

    name: str
    examples: tuple[torch.Tensor, ...]  # one for each call
    writable: bool = True

    def __str__(self):
        return self.name

    @property
    def example(self):
        return self.examples[0]

    @property
    def dtype(self):
        return self.example.dtype

    @property
    def rank(self):
        return self.example.dim()

    @property
    def is_float(self):
        return self.dtype.is_floating_point

    @property
    def shape(self):
        """Each size is an int, an expression in `tokens`, or None if it depends on data."""
        return tuple(map(_size, *(each.shape for each in self.examples)))

    @property
    def width(self):
        """The last size if it is a constant, or else 0."""
        return self.shape[-1] if self.rank and isinstance(self.shape[-1], int) else 0

    def least_size(self, dim):
        return min(each.shape[dim] for each in self.examples)

    def aliases(self, other):
        return any(map(share_storage, self.examples, other.examples))


def share_storage(first, second):
    address = first.untyped_storage().data_ptr()
    return address != 0 and address == second.untyped_storage().data_ptr()


def _size(first, with_more_tokens, with_other_data):
    if first != with_other_data:
        return None
    if first == with_more_tokens:
        return first
    factor, remainder = divmod(with_more_tokens - first, MORE_TOKENS.tokens - FIRST.tokens)
    if remainder:
        return None
    constant = first - factor * FIRST.tokens
    product = "tokens" if factor == 1 else f"{factor} * tokens"
    return f"{product} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else product


class Draft:
    def __init__(self, rng, mode):
        self.rng, self.mode = rng, mode
        self.dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16])
        self.pool: list[Value] = []
        self._inputs: list[tuple[str, str]] = []
        self._statements: list[str] = []
        self._finals: list[str] = []
        self._count, self._focus = 0, None
        self._scopes = [
            new_scope() | call._asdict() | {"draw": vocabulary.Draw()} for call in CALLS
        ]

    def chance(self, probability):
        return self.rng.random() < probability

    def either(self, *choices):
        return self.rng.choice(choices)

    def pick(self, fits=lambda value: True):
        """A live tensor, most likely a recent one."""
        candidates, self._focus = [self._focus] if self._focus else self.pool, None
        fitting = [value for value in candidates if fits(value)]
        require(fitting)
        return fitting[-1] if self.chance(0.5) else self.rng.choice(fitting)

    def dim(self, value, least=1):
        """A dimension whose size is known while compiling, and no less than `least`."""
        sizes = enumerate(value.shape)
        dims = [dim for dim, size in sizes if size and value.least_size(dim) >= least]
        require(dims)
        return self.rng.choice(dims)

    def argument(self, expression):
        """A new input, which other rules do not see."""
        name = f"x{len(self._inputs)}"
        self._run(f"{name} = {expression}")
        self._inputs.append((name, expression))
        return Value(name, tuple(scope[name] for scope in self._scopes))

    def tensor(self, shape, dtype=None, **options):
        """A new input of that shape, which other rules do not see."""
        require(None not in shape)
        dtype = dtype or self.dtype
        if self.mode.gradients and dtype.is_floating_point and self.chance(0.4):
            options["grad"] = True
        words = [f"[{', '.join(map(str, shape))}]", DTYPE_NAMES[dtype]]
        words += [f"{key}={value}" for key, value in options.items()]
        return self.argument(f"draw({', '.join(words)})")

    def new_input(self, shape, dtype=None):
        """A new live input, in any memory order."""
        options = {}
        if len(shape) > 1 and self.chance(0.4):
            options["order"] = self.permutation(len(shape))
        if self.chance(0.1):
            options["offset"] = self.either(1, 8)
        if self.mode.gradients and (dtype or self.dtype).is_floating_point and self.chance(0.3):
            options["grad"] = True
        self.pool.append(self.tensor(shape, dtype, **options))
        return self.pool[-1]

    def permutation(self, rank):
        """More often than not, one that leaves the channels last."""
        moved = rank - 1 if rank > 2 and self.chance(0.6) else rank
        return (*self.rng.sample(range(moved), moved), *range(moved, rank))

    def like(self, value, shape=None):
        """Another tensor of the same dtype and shape: a live one, or else a new input."""
        shape = value.shape if shape is None else tuple(shape)
        alike = [v for v in self.pool if (v.shape, v.dtype) == (shape, value.dtype)]
        others = [each for each in alike if each is not value]
        if others and self.chance(0.7):
            return self.rng.choice(others)
        return self.new_input(shape, value.dtype)

    def operand(self, value, varying=()):
        """What broadcasts against `value`, and varies by channel and along `varying`."""
        if self.chance(0.03):
            return self.either(0, 1, 2, 0.5 if value.is_float else 3)
        if self.chance(0.1) and None not in value.shape:
            return self.like(value)
        kept = {*varying, value.rank - 1}
        shape = [size if size and dim in kept else 1 for dim, size in enumerate(value.shape)]
        while shape[:1] == [1] and self.chance(0.3):
            del shape[0]
        return self.tensor(shape, value.dtype, std=0.5)

    def let(self, expression, *, writable=True):
        """Adds `t = expression`, and makes `t` live."""
        return self.unpack(expression, 1, writable=writable)[0]

    def unpack(self, expression, count, *, writable=True):
        names = [f"t{self._count + number}" for number in range(count)]
        self.do(f"{', '.join(names)} = {expression}")
        self._count += count
        for name in names:
            value = Value(name, tuple(scope[name] for scope in self._scopes))
            require(all(map(_is_tame, value.examples)))
            read = [each for each in self.pool if each.name in names_in(expression)]
            inherited = all(each.writable for each in read if each.aliases(value))
            self.pool.append(Value(name, value.examples, writable and inherited))
        return self.pool[-count:]

    def again(self):
        """Computes an unread result once more. A pass may take the two for one tensor."""
        unread = [[each.name] for each in self.unread()]
        alike = [rest for names, rest in map(split_assignment, self._statements) if names in unread]
        require(alike)
        self.let(self.rng.choice(alike))

    def finals(self, expression, count):
        """Like `unpack`, for results that are returned at once, and that no rule may read."""
        names = [f"t{self._count + number}" for number in range(count)]
        self.do(f"{', '.join(names)} = {expression}")
        self._count += count
        self._finals = [*self._finals, *names]

    def do(self, statement):
        self._run(statement)
        self._statements.append(statement)

    def attempt(self, rule, focus=None):
        """Applies a rule, or else leaves the program as it was. Its first pick is `focus`."""
        self._focus = focus
        before = [*self.pool], [*self._inputs], [*self._statements], self._finals, self._count
        with contextlib.suppress(Unfit):
            rule(self)
            return True
        self.pool, self._inputs, self._statements, self._finals, self._count = before
        return False

    def unread(self):
        """The results that nothing has read since they were made, or since they were written."""
        values, unread = {value.name: value for value in self.pool}, []
        for statement in self._statements:
            defined, rest = split_assignment(statement)
            unread = [name for name in unread if name not in names_in(rest)] + defined
            if not defined:
                target = values[names_in_order(statement)[0]]
                base = next(value for value in self.pool if value.aliases(target))
                unread += [base.name] if base.name[0] == "t" else []
        return [values[name] for name in dict.fromkeys(unread) if name in values]

    def finish(self, name, outputs):
        parts = self._inputs, self._statements, [each.name for each in outputs] + self._finals
        return Program(name, self.mode, *map(tuple, parts)).without_unused_inputs()

    def _run(self, statement):
        code = compile(statement, "<draft>", "exec")
        try:
            for scope in self._scopes:
                exec(code, scope)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise Unfit from error


def _is_tame(tensor):
    return 0 < tensor.numel() <= _MOST_ELEMENTS and bool(tensor.abs().max() <= _LARGEST_VALUE)
