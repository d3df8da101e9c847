"""Builds generated sources with ninja."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def tool(name):
    """The path of a program, or a skip. pip puts ninja beside Python, which may not be on PATH."""
    folders = [os.environ.get("PATH", ""), str(Path(sys.executable).parent)]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


def ninja(folder, lines):
    """Runs the build file made of `lines`, and returns what the compilers printed."""
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    done = subprocess.run([tool("ninja"), "-j1"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    return done.stdout


def one_unit(launches, headers):
    """The launches' sources as one translation unit, with kernel `i` as `unit_i::kernel_i`."""
    # Once included out here, a header's `#pragma once` keeps it out of the namespaces.
    lines = [f'#include "{x.relative_to(headers)}"' for x in sorted(headers.rglob("*.cuh"))]
    for index, launch in enumerate(launches):
        lines += [f"#define {launch.name} kernel_{index}", f"namespace unit_{index} {{"]
        lines += [launch.source, "}", f"#undef {launch.name}"]
    return "\n".join(lines) + "\n"
