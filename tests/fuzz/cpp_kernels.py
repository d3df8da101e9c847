"""Builds all the CPU kernels of a graph in one run of the C++ compiler.

Inductor starts the compiler once for each kernel, which can take three quarters of a test's time.
The kernels' code stays as Inductor wrote it.
"""

import functools
import operator
import re
from unittest import mock

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache

_SOURCE = """\
#include <torch/csrc/inductor/cpp_prefix.h>
#pragma GCC optimize("O0")
{kernels}
extern "C" void kernel(int64_t number, const int64_t* words) {{
{calls}
}}
"""


def built_together():
    """Within it, a kernel is built when it is first called, along with all that are waiting."""
    unit = _Unit()

    def defer(_, argument_types, source):
        nonlocal unit
        unit = _Unit() if unit.is_built else unit
        return unit.add(argument_types, source)

    return mock.patch.object(AsyncCompile, "cpp_pybinding", defer)


class _Unit:
    def __init__(self):
        self._kernels, self._calls, self._dispatch = [], [], None

    @property
    def is_built(self):
        return self._dispatch is not None

    def add(self, argument_types, source):
        number = len(self._kernels)
        body = re.sub(r'#include .*cpp_prefix.*|extern "C"', "", source)
        arguments = ", ".join(f"({kind})words[{at}]" for at, kind in enumerate(argument_types))
        self._kernels.append(f"namespace k{number} {{{body}}}")
        self._calls.append(f"if (number == {number}) k{number}::kernel({arguments});")
        return functools.partial(self._run, number)

    def _run(self, number, *args):
        if not self.is_built:
            source = _SOURCE.format(kernels="\n".join(self._kernels), calls="\n".join(self._calls))
            types = ["int64_t", "const int64_t*"]
            self._dispatch = CppPythonBindingsCodeCache.load_pybinding(types, source)
        words = [arg.data_ptr() if torch.is_tensor(arg) else operator.index(arg) for arg in args]
        self._dispatch(number, torch.tensor(words))
