"""What happened at each site, for people and as JSON."""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch.fx import Node

from fx_fusion._forms.form import tensors_of
from fx_fusion._fusions.fusion import FUSIONS
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import product
from fx_fusion.patterns.sites.site import Declined, Site, between

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parent)
MOST_OF_IT = 0.8  # a model's blocks have more than that share of its work
_TOP = "(top)"
_PLUMBING = (
    "_modules",
    "_orig_mod",
    "__dict__",
    "__self__",
    "__closure__",
    "cell_contents",
    "forward",
)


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
    direction: Literal["forward", "backward"] = "forward"

    @property
    def identity(self) -> tuple[str, ...]:
        return self.module, self.source, self.kind, self.direction

    def declined(self, reason: str) -> Row:
        return replace(self, fused=False, bytes_saved=0, reason=reason)

    def within(self, parent: str) -> Row:
        """The row of a graph that was traced from the module at the path `parent`."""
        return replace(self, module=_joined(parent, self.module))


@dataclass(frozen=True)
class Break:
    """A line at which Dynamo ends a graph. `hint` has its advice, one on each line."""

    source: str
    reason: str
    hint: str = ""


@dataclass(frozen=True)
class Report:
    """The sites of one call, and of its backward if it has one.

    `parted` has those that would be fused but for the `breaks`. `compiled_share` is that of the
    forward's matmul and convolution FLOPs which lay in a graph.
    """

    sites: tuple[Row, ...]
    breaks: tuple[Break, ...] = ()
    parted: tuple[Row, ...] = ()
    compiled_share: float = 1.0

    @property
    def counts(self) -> dict[str, int]:
        """The recognised sites of each kind in the forward pass, fused or not."""
        counted = [kind for fusion in FUSIONS for kind in fusion.counted]
        found = Counter(row.kind for row in self.sites if row.direction == "forward")
        return {kind: found[kind] for kind in counted}

    def to_json(self) -> str:
        return json.dumps({"counts": self.counts, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        lines = [*about_the_share(self.compiled_share), ""]
        lines += self._sites_table() if self.sites or self.parted else ["fx_fusion found no sites"]
        if self.breaks:
            head, *rest = aligned(
                [("graph break", "cause"), *(astuple(x)[:2] for x in self.breaks)]
            )
            lines += ["", head]
            for line, each in zip(rest, self.breaks, strict=True):
                lines += [line, *(f"    hint: {hint}" for hint in each.hint.splitlines())]
            lines.append(f"sites that graph breaks part: {len(self.parted)}")
        return "\n".join(lines)

    def _sites_table(self) -> list[str]:
        lost = {row.identity for row in self.parted}
        rows = [row for row in self.sites if row.fused or row.identity not in lost]
        rows += self.parted
        table = [("module", "source", "kind", "shape", "count", "saved", "outcome")]
        table += [_cells(row, count) for row, count in _folded(rows)]
        fused = sum(row.fused for row in rows)
        in_place = sum(row.in_place for row in rows)
        saved = _in_units(sum(row.bytes_saved for row in rows))
        total = f"{fused} of {len(rows)} sites fused, {in_place} in place"
        return [*aligned(table), f"{total}; {saved} less memory traffic than in eager mode"]

    __repr__ = __str__


def about_the_share(share: float) -> list[str]:
    """It rounds down, so that 100% means all. If much is left out, a second line has a cure."""
    said = f"{math.floor(100 * share + 1e-9)}% of the matmul and convolution FLOPs were compiled."
    cure = (
        "The rest ran eagerly, with no fusion. Remove the graph breaks, or compile the `forward` "
        "of each block that lies behind one, before any hook wraps it."
    )
    return [said] if share >= MOST_OF_IT else [said, cure]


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


def parted_rows(unbroken: Iterable[Row], broken: Iterable[Row]) -> list[Row]:
    """The sites of the forward that only the model without its graph breaks has fused."""
    rows = [row for row in unbroken if row.fused and row.direction == "forward"]
    spare = [row for row in broken if row.fused and row.direction == "forward"]
    for start in (0, 1):  # and then without the module, whose path may differ under a checkpoint
        rows, spare = _without(rows, spare, start), _without(spare, rows, start)
    return [replace(row.declined("a graph break parts it"), in_place=False) for row in rows]


def _without(rows: Iterable[Row], others: Iterable[Row], start: int) -> list[Row]:
    """Each of `others` takes away one row that has its identity from `start` on."""
    counts, left = Counter(row.identity[start:] for row in others), []
    for row in rows:
        counts[row.identity[start:]] -= 1
        left += [row] * (counts[row.identity[start:]] < 0)
    return left


def break_at(stack_trace: str, reason: str, hint: str) -> Break:
    return Break(_source(stack_trace), reason, hint)


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]


def place_of(node: Node) -> str:
    return f"{_module(node)} ({_source(node.meta.get('stack_trace'))})"


def module_of(node: Node, within: str) -> str:
    """For a graph that was traced from the module at the path `within`. The top is ""."""
    return _joined(within, _module(node)).removeprefix(_TOP)


def _joined(parent: str, child: str) -> str:
    return _path(f"{parent}.{child.removeprefix(_TOP)}")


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
    is_forward = row.direction == "forward"
    if row.fused:
        saved = _in_units(count * row.bytes_saved) if row.bytes_saved or is_forward else ""
        outcome = "fused" + ", in place" * row.in_place
    else:
        saved, outcome = "", f"not fused: {row.reason}"
    kind = row.kind if is_forward else f"{row.kind}, backward"
    return row.module, row.source, kind, shape, str(count), saved, outcome


def _in_units(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
