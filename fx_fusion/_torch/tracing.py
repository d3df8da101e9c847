"""What Dynamo and AOTAutograd know of the code that they trace."""

import contextlib
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

_IN_A_LOOP = "a break in this loop makes its function run eagerly, with any sites of its own"
_FOR_A_LOOP = "Remove that break, or compile what the loop calls."


def traced_modules() -> list[nn.Module]:
    """Those that the frame now being compiled has touched. Empty, outside Dynamo."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    touched = translator.output.side_effects.keepalive if translator else ()
    return [each for each in touched if isinstance(each, nn.Module)]


@contextlib.contextmanager
def noting_breaks(note: Callable[[CodeType, str, str, str], None]) -> Iterator[None]:
    """Calls `note(code, stack_trace, cause, hint)` at each graph break in compiling `code`.

    A backend does not hear of a break in a loop, or of one that has no op before it.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    translator: Any = InstructionTranslatorBase
    stock = translator.log_graph_break

    def log_graph_break(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        cause, hint = _cause(exc), _hints(exc)
        if "break in loop" in cause.lower():  # the same break again, as it hits the whole frame
            stack, cause, hint = stack[:1], _IN_A_LOOP, _FOR_A_LOOP
        note(self.output.root_tx.f_code, "".join(traceback.format_list(stack)), cause, hint)
        stock(self, code_options, reason, exc)

    translator.log_graph_break = log_graph_break
    try:
        yield
    finally:
        translator.log_graph_break = stock


def _cause(error: Exception) -> str:
    """Dynamo's own name for it, which its documentation lists."""
    return str(getattr(error, "gb_type", None) or error).strip().partition("\n")[0]


def _hints(error: Exception) -> str:
    """One on each line."""
    found = re.findall(r"^  Hint: (.*(?:\n    .*)*)", str(error), re.MULTILINE)
    return "\n".join(dict.fromkeys(" ".join(each.split()) for each in found))


@contextlib.contextmanager
def noting_recompiles(note: Callable[[CodeType, str, str, str], None]) -> Iterator[None]:
    """As `noting_breaks`, for each function that is compiled more often than the user allows."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    limit, compiled = torch._dynamo.config.recompile_limit, Counter[CodeType]()
    with register_bytecode_hook(lambda code, *_, **__: compiled.update([code])):
        yield
    for code in (each for each, count in compiled.items() if count > limit):
        cause = f"it was compiled {compiled[code]} times, and runs eagerly after {limit}"
        hint = "Raise torch._dynamo.config.recompile_limit. If only sizes differ, use dynamic=True."
        note(code, f'File "{code.co_filename}", line {code.co_firstlineno}', cause, hint)


def is_a_restart(error: Exception) -> bool:
    """No failure: Dynamo is asked to trace again, as when a float turns out to be a constant."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)
