"""What all forms share: the roles of their fields, and ways to reach their tensors."""

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, cast, get_args, get_origin, get_type_hints

import torch

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OPERAND_DTYPES = (*ACTIVATION_DTYPES, torch.float64)
_PLAIN = (bool, int, float, str, torch.dtype, type(None))


class Role(enum.Enum):
    INPUT = "what a piece works on, and what an in-place twin overwrites"
    STREAM = "another tensor as large as the input"
    TABLE = "a rotary table"
    TERM = "an addend of a coefficient"
    OTHER = "any other tensor, or none"


T = TypeVar("T")
Input = Annotated[T, Role.INPUT]
Stream = Annotated[T, Role.STREAM]
Table = Annotated[T, Role.TABLE]
Term = Annotated[T, Role.TERM]


STORED: dict[str, type] = {}  # the forms that an op's string may name


class Form:
    """The base of all forms. A value that is no form, tuple or plain value is a tensor."""

    def __init_subclass__(cls, *, stored: bool = True) -> None:
        super().__init_subclass__()
        if stored and STORED.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"form: expected a name of its own, got {cls.__name__} again")


class KernelForm(Form, stored=False):
    """The whole form of an op. It says what its results can do on their way to memory."""

    def stored_as(self, number: int, dtype: torch.dtype) -> Any:
        """The form with this result in `dtype`, or None if the kernel cannot do that."""
        return None

    def as_source(self) -> tuple[Any, Any] | None:
        """Its input and that input's `Source`, if another kernel could do all of its work."""
        return None


@dataclass(frozen=True)
class Field:
    name: str
    type: Any
    role: Role = Role.OTHER


def fields_of(form: Form) -> tuple[Field, ...]:
    return _declared(cast(type, type(form)))


@functools.cache
def _declared(form_type: type) -> tuple[Field, ...]:
    return tuple(
        Field(name, *(get_args(hint) if get_origin(hint) is Annotated else (hint,)))
        for name, hint in get_type_hints(form_type, include_extras=True).items()
        if get_origin(hint) is not ClassVar
    )


def map_tensors(form: Any, convert: Callable[[Any, Field], Any], field: Any = None) -> Any:
    """A copy of `form` with `convert(tensor, its field)` in place of each tensor."""
    if isinstance(form, tuple):
        return tuple(map_tensors(each, convert, field) for each in form)
    if isinstance(form, Form):
        fields = fields_of(form)
        return type(form)(*(map_tensors(getattr(form, f.name), convert, f) for f in fields))
    return form if isinstance(form, _PLAIN) else convert(form, field)


def tensors_of(form: Any, *roles: Role, role: Role = Role.OTHER) -> Iterator[Any]:
    """The tensors of `form` that have one of `roles`, or else all of them."""
    if isinstance(form, tuple):
        for each in form:
            yield from tensors_of(each, *roles, role=role)
    elif isinstance(form, Form):
        for field in fields_of(form):
            yield from tensors_of(getattr(form, field.name), *roles, role=field.role)
    elif not isinstance(form, _PLAIN) and (role in roles or not roles):
        yield form
