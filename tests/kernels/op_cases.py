"""The cases that the CPU reference, the host rig and the GPU all run.

A case takes a `Workspace`, calls an op, and checks both the values and the memory around them.
"""

import cases_adaln
import cases_backward
import cases_blends
import cases_block_scales
import cases_forms
import cases_norm_rope
import cases_sinks
import cases_windows
import cases_winograd
from launches import launches_of
from workspace import Workspace

_MODULES = (
    cases_norm_rope,
    cases_adaln,
    cases_forms,
    cases_sinks,
    cases_backward,
    cases_windows,
    cases_winograd,
    cases_blends,
    cases_block_scales,
)
CASES = {
    f"{module.__name__.removeprefix('cases_')}-{name}": case
    for module in _MODULES
    for name, case in module.CASES.items()
}


def launches_for(names):
    return launches_of(lambda: [CASES[name](Workspace("cpu", checking=False)) for name in names])
