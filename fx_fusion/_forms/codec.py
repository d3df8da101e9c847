"""A form as the string argument of an op.

The string names the op's tensors in order, and then spells the form with those names:

    x, w -> Normed(x, Norm('rms', 1e-06, Coefficient((w,))), bfloat16)

It is parsed, never evaluated. Exported programs store it, so what parses today must always parse.
"""

import ast
import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import torch

from fx_fusion._forms.form import STORED, Field, Form, Role, fields_of, map_tensors

# Every dtype parses, so that the op's own check can name the argument that has a wrong one.
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_CONSTANTS = {**_DTYPES, "inf": float("inf"), "nan": float("nan")}


@dataclasses.dataclass(frozen=True)
class Name:
    """Stands for a tensor in a form."""

    text: str


def encode(names: Sequence[Name], form: Form) -> str:
    return f"{', '.join(name.text for name in names)} -> {_spell(form)}"


def arguments(form: Form) -> tuple[list[Any], list[Any], str]:
    """The `inputs`, `operands` and `form` of an op, for a form that holds tensors or nodes."""
    inputs: list[tuple[Any, Name]] = []
    operands: dict[Any, Name] = {}
    counts = Counter[str]()

    def name_of(tensor: Any, field: Field) -> Name:
        if field.role is not Role.INPUT and tensor in operands:
            return operands[tensor]
        stem = "t" if field.role is Role.TERM else field.name
        name = Name(f"{stem}{counts[stem]}")
        counts[stem] += 1
        if field.role is Role.INPUT:
            inputs.append((tensor, name))
        else:
            operands[tensor] = name
        return name

    named = map_tensors(form, name_of)
    text = encode([*(name for _, name in inputs), *operands.values()], named)
    return [tensor for tensor, _ in inputs], list(operands), text


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> tuple[tuple[str, ...], Form]:
    header, _, body = text.partition(" -> ")
    names = tuple(header.split(", "))
    try:
        form = _parse(ast.parse(body, mode="eval").body, names)
    except (SyntaxError, KeyError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"form: expected 'names -> Form(...)', got {text!r}") from error
    if not isinstance(form, Form) or len(set(names)) != len(names):
        raise ValueError(f"form: expected 'names -> Form(...)' with no name twice, got {text!r}")
    _check_fields(form)
    return names, form


def bind(text: str, tensors: Sequence[Any]) -> Any:
    """The form, with `tensors` in place of the names."""
    names, form = decode(text)
    if len(names) != len(tensors):
        raise ValueError(f"form: expected {len(names)} tensors {names}, got {len(tensors)}")
    named = dict(zip(names, tensors, strict=True))
    return map_tensors(form, lambda name, _: named[name.text])


def _spell(value: Any) -> str:
    if isinstance(value, Name):
        return value.text
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple):
        return f"({', '.join(map(_spell, value))}{',' * (len(value) == 1)})"
    if not isinstance(value, Form):
        return repr(value)
    arguments = []
    for field in dataclasses.fields(value):  # type: ignore[arg-type]
        each = getattr(value, field.name)
        if field.default is dataclasses.MISSING and not isinstance(each, bool):
            arguments.append(_spell(each))
        elif each != field.default:
            arguments.append(f"{field.name}={_spell(each)}")
    return f"{type(value).__name__}({', '.join(arguments)})"


def _parse(node: ast.expr, names: tuple[str, ...]) -> Any:
    if isinstance(node, ast.Name):
        return Name(node.id) if node.id in names else _CONSTANTS[node.id]
    if isinstance(node, ast.Tuple):
        return tuple(_parse(each, names) for each in node.elts)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_parse(node.operand, names)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        keywords = {str(each.arg): _parse(each.value, names) for each in node.keywords}
        return STORED[node.func.id](*(_parse(each, names) for each in node.args), **keywords)
    return ast.literal_eval(node)


def _check_fields(value: Any) -> None:
    """Some fields are spelt into CUDA source, so each must be what its form declares."""
    if isinstance(value, tuple):
        for each in value:
            _check_fields(each)
    for field in fields_of(value) if isinstance(value, Form) else ():
        given = getattr(value, field.name)
        if not _is_a(given, field.type):
            place = f"{type(value).__name__}.{field.name}"
            raise ValueError(f"form: expected {_named(field.type)} as {place}, got {_spell(given)}")
        _check_fields(given)


def _is_a(value: Any, hint: Any) -> bool:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_a(value, each) for each in options)
    if origin is Literal:
        return any(type(value) is type(each) and value == each for each in options)
    if origin is tuple:
        return type(value) is tuple and all(_is_a(each, options[0]) for each in value)
    if hint is float and type(value) is int:
        return abs(value) < 2**63
    return type(value) is (Name if isinstance(hint, TypeVar) else origin or hint)


def _named(hint: Any) -> str:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(repr if origin is Literal else _named, options))
    if origin is tuple:
        return f"a tuple of {_named(options[0])}"
    return "a tensor's name" if isinstance(hint, TypeVar) else hint.__name__
