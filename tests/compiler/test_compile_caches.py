"""Inductor's FX cache and the AOT cache, shared between processes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from blocks import block_inputs, check, heads, norm_rope, projection, run_python, tables
from torch._dynamo.utils import counters

import fx_fusion
from fx_fusion import _sources

SCRIPT = """
    import json, sys
    sys.path.insert(0, sys.argv[1])
    import fx_fusion, test_compile_caches
    assert fx_fusion.__file__.startswith(sys.argv[1])
    print(json.dumps([test_compile_caches.outcome(**flags) for flags in json.loads(sys.argv[2])]))
"""


def model(x, weight, cos, sin):
    return norm_rope(heads(x @ weight), sin, cos)


def outcome(**flags):
    """The op that a new compile runs, and its hits in the FX and the AOT cache."""
    torch._dynamo.reset()
    counters.clear()
    with fx_fusion.config.patch(**flags):
        (op,) = check(model, block_inputs()[0], projection(), *tables()).ops
    fx, aot = counters["inductor"], counters["aot_autograd"]
    return [op, fx["fxgraph_cache_hit"], aot["autograd_cache_hit"]]


def test_a_second_process_hits_unless_a_flag_or_the_source_differs(monkeypatch):
    assert outcome() == ["norm_rope_", 0, 0]
    flags = json.dumps([{}, {"inplace": False}])
    printed = run_python(SCRIPT, Path(fx_fusion.__file__).parent.parent, flags)
    assert json.loads(printed.splitlines()[-1]) == [["norm_rope_", 1, 1], ["norm_rope", 0, 0]]

    monkeypatch.setattr(_sources, "digest", lambda: "changed")
    assert outcome() == ["norm_rope_", 0, 0]


@pytest.mark.slow
def test_a_second_process_misses_after_an_edit(tmp_path):
    package = tmp_path / "fx_fusion"
    shutil.copytree(Path(fx_fusion.__file__).parent, package)
    outcome()

    def in_the_copy():
        return json.loads(run_python(SCRIPT, tmp_path, "[{}]").splitlines()[-1])

    assert in_the_copy() == [["norm_rope_", 1, 1]]
    with (package / "_forms" / "form.py").open("a") as source:
        source.write("\n")
    assert in_the_copy() == [["norm_rope_", 0, 0]]


def test_every_source_file_is_part_of_the_key(tmp_path, monkeypatch):
    package = tmp_path / "fx_fusion"
    shutil.copytree(Path(fx_fusion.__file__).parent, package)
    monkeypatch.setattr(_sources, "_PACKAGE", package)
    keys = [_sources.digest.__wrapped__()]
    assert keys == [_sources.digest()]
    for file in (*package.rglob("*.py"), *package.rglob("*.cuh")):
        file.write_bytes(file.read_bytes() + b"\n")
        keys.append(_sources.digest.__wrapped__())
    assert len(set(keys)) == len(keys) > 50
