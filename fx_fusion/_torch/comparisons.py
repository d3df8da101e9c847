"""`tensor == "text"`, at which the Dynamo of torch 2.11 breaks its graph.

Wan's and Qwen-Image's VAEs compare their cached frames with a marker. That is within a loop, so the
break would cut the decoder into single blocks, and each cut lies between two convolutions.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import ConstantVariable, TensorVariable

# Is given the backend, or the options if that is Inductor.
Wanted = Callable[[Callable[..., Any] | Mapping[str, Any]], bool]


def trace_through(is_wanted: Wanted) -> None:
    """Gives eager's answer, in the frames that are traced for such a backend."""
    handlers = symbolic_convert.compare_op_handlers
    for sign in ("==", "!=") if torch.__version__ < "2.16" else ():
        handlers[sign] = functools.partial(_compare, handlers[sign], sign == "!=", is_wanted)


def _compare(
    stock: Callable[..., Any], answer: bool, is_wanted: Wanted, tx: Any, pair: Any, kwargs: Any
) -> Any:
    if is_wanted(_backend_of(tx)) and _is_a_tensor_and_a_string(pair):
        return ConstantVariable.create(answer)
    return stock(tx, pair, kwargs)


def _is_a_tensor_and_a_string(pair: Any) -> bool:
    """A subclass may define the comparison."""
    text, x = sorted((each.realize() for each in pair), key=lambda x: type(x) is TensorVariable)
    is_plain = type(x) is TensorVariable and x.python_type() in (torch.Tensor, torch.nn.Parameter)
    return is_plain and type(text) is ConstantVariable and type(text.value) is str


def _backend_of(tx: Any) -> Any:
    backend: Any = torch._dynamo.eval_frame.innermost_backend(tx.output.compiler_fn)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return backend.config
    backend = getattr(backend, "compiler_fn", backend)
    return backend.func if isinstance(backend, functools.partial) else backend
