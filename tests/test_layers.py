"""Imports go one way."""

import ast
import graphlib
import os
from pathlib import Path

import fx_fusion

PACKAGE = Path(fx_fusion.__file__).parent

# What each layer may import, besides itself.
_PATTERNS = ["_forms", "patterns.graph", "patterns.algebra", "patterns.sites", "patterns.norm"]
_BASE = ["_forms", "_sources", "_torch"]
LAYERS = {
    "_forms": [],
    "_sources": [],
    "_torch": ["_sources"],
    "_inductor": ["_library"],
    "patterns.graph": [],
    "patterns.algebra": _PATTERNS[:2],
    "patterns.sites": _PATTERNS[:3],
    "patterns.norm": _PATTERNS[:4],
    "patterns.linear": _PATTERNS[:3],
    "patterns": [*_PATTERNS, "patterns.linear"],  # and so no fusion's pattern imports another's
    "_runtime": _BASE,
    "_library": [*_BASE, "_runtime"],
    "ops": [*_BASE, "_library"],
    "_doctor": ["ops", "_runtime"],
    "_fusions": ["_forms", "patterns", "_inductor", "_runtime", "_library"],
    "_config": ["_fusions"],
    "_compiler": [*_BASE, "patterns", "_inductor", "_runtime", "_fusions", "_config"],
    "_compare": ["_inductor", "_config", "_compiler"],
}


def modules():
    """Each module's name within the package, and its file."""
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = file.relative_to(PACKAGE).with_suffix("").parts
            yield ".".join(part for part in parts if part != "__init__"), file


def imports():
    """What each module imports of the package, at its top or within a function."""
    files, found = dict(modules()), {}
    for name, file in files.items():
        statements = [n for n in ast.walk(ast.parse(file.read_text())) if hasattr(n, "names")]
        dotted = [
            f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            for node in statements
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        ]
        ours = [each.removeprefix("fx_fusion.") for each in dotted if each.startswith("fx_fusion")]
        found[name] = {each if each in files else each.rpartition(".")[0] for each in ours}
    return found


def is_within(name, layer):
    return name == layer or name.startswith(f"{layer}.")


def test_each_layer_imports_only_those_below_it():
    faults = []
    for name, imported in imports().items():
        if name in ("", "__main__"):
            continue
        layer = max((each for each in LAYERS if is_within(name, each)), key=len)
        own = ".".join(name.split(".")[:2]) if layer == "patterns" else layer
        allowed = [own, *LAYERS[layer]]
        faults += [(name, x) for x in imported if not any(is_within(x, each) for each in allowed)]
    assert faults == []


def test_there_is_no_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 50
