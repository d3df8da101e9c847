"""What happened at each site, for people and as JSON."""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms import tensors_of
from fx_fusion._fusions import FUSIONS
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import example_size
from fx_fusion.patterns.graph.sizes import product
from fx_fusion.patterns.sites.site import Declined, Site, between

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parent)
_TOP = "(top)"
_PLUMBING = ("_modules", "_orig_mod", "__dict__", "__self__", "__closure__", "cell_contents")


@dataclass(frozen=True)
class Row:
    """One site. `reason` says why it was not fused."""

    module: str
    source: str
    kind: str
    shape: tuple[int | str, ...]
    dtype: str
    fused: bool
    in_place: bool
    bytes_saved: int
    reason: str | None

    def declined(self, reason: str) -> Row:
        return replace(self, fused=False, bytes_saved=0, reason=reason)

    def within(self, parent: str) -> Row:
        """The row of a graph that was traced from the module at the path `parent`."""
        return replace(self, module=_path(f"{parent}.{self.module.removeprefix(_TOP)}"))


@dataclass(frozen=True)
class Report:
    """The sites of one forward pass, in the order in which they run."""

    sites: tuple[Row, ...]

    @property
    def counts(self) -> dict[str, int]:
        """The recognised sites of each kind, fused or not."""
        counted = [kind for fusion in FUSIONS for kind in fusion.counted]
        return {kind: sum(row.kind == kind for row in self.sites) for kind in counted}

    def to_json(self) -> str:
        sites = [asdict(row) for row in self.sites]
        return json.dumps({"counts": self.counts, "sites": sites}, indent=2)

    def __str__(self) -> str:
        if not self.sites:
            return "fx_fusion found no sites"
        table = [("module", "source", "kind", "shape", "count", "saved", "outcome")]
        table += [_cells(row, count) for row, count in _folded(self.sites)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        fused = sum(row.fused for row in self.sites)
        in_place = sum(row.in_place for row in self.sites)
        saved = _in_units(sum(row.bytes_saved for row in self.sites))
        total = f"{fused} of {len(self.sites)} sites fused, {in_place} in place"
        return "\n".join([*lines, f"{total}; {saved} less memory traffic than in eager mode"])

    __repr__ = __str__


def rows_of(found: Site[Any] | Declined) -> list[Row]:
    """Call this before the rewrite removes the nodes of a site."""
    if isinstance(found, Site) and found.is_second_result:
        return []
    saved, reason = (_bytes_saved(found), None) if isinstance(found, Site) else (0, found.reason)
    shares = [example_size(product(subject.shape)) for subject in found.subjects]
    return [
        Row(
            _module(subject.node),
            _source(subject.node.meta.get("stack_trace")),
            subject.kind,
            tuple(size if isinstance(size, int) else str(size) for size in subject.shape),
            _dtype_name(found.replaced[-1] if found.replaced else subject.node),
            fused=reason is None,
            in_place=False,
            bytes_saved=saved * share // max(1, sum(shares)),
            reason=reason,
        )
        for subject, share in zip(found.subjects, shares, strict=True)
    ]


def place_of(node: Node) -> str:
    return f"{_module(node)} ({_source(node.meta.get('stack_trace'))})"


def _dtype_name(node: Node) -> str:
    return str(nodes.dtype(node)).removeprefix("torch.")


def _bytes_saved(site: Site[Any]) -> int:
    """What the site's ops read and write in eager mode, less what the fused op does."""

    def size(node: Node) -> int:
        if not nodes.is_tensor(node):
            return 0
        return example_size(nodes.numel(node)) * nodes.dtype(node).itemsize

    steps: dict[object, set[Node]] = defaultdict(set)
    for node in between(site.replaced, site.leaves):
        steps[_eager_op(node)].add(node)
    apart = 0
    for step in steps.values():
        if not all(map(nodes.is_view, step)):
            inputs = {each for node in step for each in node.all_input_nodes} - step
            results = [node for node in step if not step.issuperset(node.users)]
            apart += sum(map(size, (*inputs, *results)))
    views = set(tensors_of(site.form))
    read = sum(example_size(product(v.shape)) * nodes.dtype(v.node).itemsize for v in views)
    return max(0, apart - read - sum(map(size, site.replaced)))


def _eager_op(node: Node) -> object:
    """The call in the model that the node was decomposed from."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][0] if stack else node


def _module(node: Node) -> str:
    """From the expression by which Dynamo reached it, such as `L['self']._modules['blocks'][0]`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    source = re.sub(r"^(getattr\()*\w+\['\w+'\]", "", stack[-1][0]) if stack else ""
    return _path(source)


def _path(source: str) -> str:
    names = [name for name in re.findall(r"\w+", source) if name not in _PLUMBING]
    return ".".join(names) or _TOP


@functools.lru_cache(maxsize=256)  # repeated blocks share their traces
def _source(stack_trace: str | None) -> str:
    frames = _FRAME.findall(stack_trace or "")
    own = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, _NOT_THE_MODEL))]
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else "?"


def _folded(rows: Iterable[Row]) -> list[tuple[Row, int]]:
    """Rows that differ only in the number of their block become one."""
    groups: dict[Row, list[Row]] = {}
    for row in rows:
        groups.setdefault(replace(row, module=re.sub(r"\b\d+\b", "*", row.module)), []).append(row)
    return [
        (key if len({row.module for row in group}) > 1 else group[0], len(group))
        for key, group in groups.items()
    ]


def _cells(row: Row, count: int) -> Any:
    shape = f"{row.dtype}[{', '.join(map(str, row.shape))}]"
    if row.fused:
        saved, outcome = _in_units(count * row.bytes_saved), "fused" + ", in place" * row.in_place
    else:
        saved, outcome = "", f"not fused: {row.reason}"
    return row.module, row.source, row.kind, shape, str(count), saved, outcome


def _in_units(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
