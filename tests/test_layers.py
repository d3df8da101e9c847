"""Imports go one way, torch's private names lie in one folder, and a fusion keeps to its own."""

import ast
import graphlib
import os
import re
from pathlib import Path

import fx_fusion
from fx_fusion._forms.form import STORED

PACKAGE = Path(fx_fusion.__file__).parent

# What each layer may import, besides itself. A fusion and its finder count as one.
_BASE = ["_sources", "_torch", "_forms", "_ends.functions"]
_SHARED = "graph", "algebra", "sites", "norm", "linear", "ends", "convolutions"
_PATTERNS = [f"patterns.{x}" for x in _SHARED]
_OPS = [*_BASE, "_runtime", "_library", "_ends"]
_INTERFACE = [f"_fusions.{x}" for x in ("builder", "fusion", "kernel", "matmuls", "timing")]
_GRADIENTS = [f"_autograd.{x}" for x in ("family", "formula", "requests")]
LAYERS = {
    "_sources": [],
    "_forms": [],
    "_torch": ["_sources", "_library"],
    "_runtime": _BASE,
    "_library": [*_BASE, "_runtime"],
    "_ends": _OPS,
    **{layer: [*_BASE, *_PATTERNS[:at]] for at, layer in enumerate(_PATTERNS)},
    "patterns": [*_BASE, *_PATTERNS],
    **dict.fromkeys(_INTERFACE, (*_OPS, *_PATTERNS, *_INTERFACE)),
    **dict.fromkeys(_GRADIENTS, (*_OPS, *_GRADIENTS)),
    "_fusions": [*_OPS, *_PATTERNS, *_INTERFACE, *_GRADIENTS, "ops"],
    "ops": [*_OPS, "_fusions"],
    "_autograd": [*_BASE, *_PATTERNS, *_INTERFACE],
    "_config": _INTERFACE,
    "_doctor": ["_runtime", *_INTERFACE],
    "_compiler": [*_OPS, *_PATTERNS, *_INTERFACE, "_autograd", "_config"],
    "_compare": ["_torch", "_config", "_compiler"],
}
FUSIONS = sorted(each.name for each in (PACKAGE / "_fusions").glob("[a-z]*/"))
KEYS = ("id", "attr", "name", "value")  # of the syntax tree
SUBJECT = r'(?:Subject(?:\.of)?\(|absorb\()\s*"(\w+)"'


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


def owner(name):
    """The fusion that a module belongs to, if any."""
    return next((x for x in FUSIONS if any(is_within(name, y) for y in folders_of(x))), None)


def folders_of(fusion):
    return [f"_fusions.{fusion}", f"patterns.{fusion}"]


def test_each_layer_imports_only_those_below_it():
    faults = []
    for name, imported in imports().items():
        if name in ("", "__main__"):
            continue
        layer = max((each for each in LAYERS if is_within(name, each)), key=len)
        own = folders_of(owner(name)) if layer in ("patterns", "_fusions") else [layer]
        allowed = [*own, *LAYERS[layer]]
        faults += [(name, x) for x in imported if not any(is_within(x, each) for each in allowed)]
    assert faults == []


def test_there_is_no_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 50


def private_names(tree):
    """Those of other objects than `self`, and of ATen's ops, whose names are their schemas."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
            if ast.unparse(node.value) not in ("self", "aten"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)
            yield from (each for each in dotted if re.match(r"torch\..*\b_[a-zA-Z]", each))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from re.findall(r"^'(_[a-zA-Z]\w*)'$", ast.unparse(node.args[1]))


def test_private_names_of_torch_lie_in_one_folder():
    found = {name: [*private_names(ast.parse(file.read_text()))] for name, file in modules()}
    assert sum(map(len, found.values())) > 50
    assert {name: x for name, x in found.items() if x and not is_within(name, "_torch")} == {}


def names_in(file):
    """Its identifiers and its strings, without its prose."""
    fields = (getattr(x, key, None) for x in ast.walk(ast.parse(file.read_text())) for key in KEYS)
    return {each for each in fields if isinstance(each, str)}


def test_only_a_fusion_names_its_ops_kinds_and_forms():
    """`ops` has the public functions for them."""
    files = {name: file for name, file in modules() if not is_within(name, "ops")}
    names = {x: owner(form.__module__.removeprefix("fx_fusion.")) for x, form in STORED.items()}
    for name, file in files.items():
        defined = re.findall(r'name = "(\w+)"|"(\w+)\(Tensor', text := file.read_text())
        own = [*map("".join, defined), *re.findall(SUBJECT, text)] if owner(name) else []
        names |= dict.fromkeys(own, owner(name))
    names = {name: fusion for name, fusion in names.items() if fusion}
    assert {"AdaLN", "norm_rope_backward", "linear_sum", "modulate"} <= names.keys()
    plain_words = {"activation", "cast", "norm"}
    faults = [
        (module, name)
        for module, file in files.items()
        for name in names_in(file) & names.keys() - plain_words
        if names[name] != owner(module)
    ]
    assert faults == []
