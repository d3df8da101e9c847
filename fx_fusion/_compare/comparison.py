"""What `compare` found, for people and as JSON."""

import json
import math
import statistics
from dataclasses import dataclass
from typing import Any

from fx_fusion._compare import clocks
from fx_fusion._compare.timing import Timing
from fx_fusion._compiler.report import MOST_OF_IT, about_the_share, aligned

_LEAST_NOISE = 0.01  # Inductor's tuner does not pick the same kernels in every compilation
_STANDARD_ERRORS = 3
_BUSY_SHARE = 0.85  # below this, the GPU waits for more than the gaps between its kernels
_NOTHING_FUSED = "None of fx_fusion's own kernels ran. fx_fusion.explain says why."

_LINES = {  # each figure's label and format
    "time_ms": ("time, ms", ".3f"),
    "spread_ms": ("  spread, ±", ".3f"),
    "matmul_ms": ("  matmul", ".3f"),
    "attention_ms": ("  attention", ".3f"),
    "glue_ms": ("  glue", ".3f"),
    "host_ms": ("host time, ms", ".3f"),
    "peak_mib": ("peak memory, MiB", ".0f"),
    "compile_s": ("compile time, s", ".1f"),
    "from_eager": ("distance from eager", ".2e"),
    "gradients_from_eager": ("  of the gradients", ".2e"),
}


@dataclass(frozen=True)
class Column:
    """One backend. It has no `timing` on the CPU."""

    name: str
    compile_s: float
    from_eager: float | None
    timing: Timing | None
    gradients_from_eager: float | None = None


class Comparison:
    """Print it for a table, or use `to_json()`."""

    def __init__(
        self,
        device: str,
        blocks: int,
        stock: Column,
        ours: Column,
        share: float = 1.0,
        has_fused: bool = True,
    ) -> None:
        self._title = f"{device}, compiled " + (f"by its {blocks} blocks" if blocks else "whole")
        self._columns = {each.name: _figures(each) for each in (stock, ours)}
        self._summary: dict[str, Any] = {"device": device, "gain": None, "noise": None}
        self._summary["compiled_share"] = share
        self._notes = [
            "Nothing was timed, as the model is not on a GPU. Reference ops gave the values."
        ]
        if stock.timing and ours.timing:
            gain, noise = _gain(stock.timing, ours.timing)
            self._summary |= {"gain": gain, "noise": noise}
            self._notes = [_verdict(gain, noise, stock.name, ours.name)]
            self._notes += _caveats(stock.name, stock.timing) + _caveats(ours.name, ours.timing)
        self._notes += [] if has_fused else [_NOTHING_FUSED]
        self._notes += about_the_share(share) if share < MOST_OF_IT else []

    def to_json(self) -> str:
        return json.dumps(self._summary | self._columns | {"notes": self._notes}, indent=2)

    def __str__(self) -> str:
        table = [["", *self._columns]]
        for key, (label, style) in _LINES.items():
            values = [each[key] for each in self._columns.values()]
            if None not in values:
                table.append([label, *(format(value, style) for value in values)])
        return "\n".join([self._title, *aligned(table), *self._notes])

    def __repr__(self) -> str:
        return f"<Comparison: {self._notes[0]}>"  # at a prompt, the table is right above


def _figures(column: Column) -> dict[str, float | None]:
    figures: dict[str, float | None] = dict.fromkeys(_LINES)
    figures |= {
        "from_eager": column.from_eager,
        "gradients_from_eager": column.gradients_from_eager,
    }
    if timing := column.timing:
        low, median, high = statistics.quantiles(timing.samples_ms)
        figures |= {"time_ms": median, "spread_ms": (high - low) / 2, "compile_s": column.compile_s}
        figures |= {"host_ms": timing.host_ms, "peak_mib": timing.peak_mib}
        for kind in clocks.KINDS if timing.kernels else ():
            micros = (each.us for each in timing.kernels if clocks.kind_of(each.name) == kind)
            figures[f"{kind}_ms"] = sum(micros) / 1e3
    return figures


def _gain(stock: Timing, ours: Timing) -> tuple[float, float]:
    """The share of time saved, and its uncertainty. A round's two samples share a clock speed."""
    gains = [1 - b / a for a, b in zip(stock.samples_ms, ours.samples_ms, strict=True)]
    low, median, high = statistics.quantiles(gains)
    standard_error = 0.93 * (high - low) / math.sqrt(len(gains))  # of a median, from the quartiles
    return median, max(_STANDARD_ERRORS * standard_error, _LEAST_NOISE)


def _verdict(gain: float, noise: float, stock: str, ours: str) -> str:
    if abs(gain) <= noise:
        return f"No difference: {abs(gain):.1%} is within the noise of {noise:.1%}."
    way = "less" if gain > 0 else "more"
    return f"{ours} takes {abs(gain):.1%} {way} time than {stock}, with a noise of {noise:.1%}."


def _caveats(name: str, timing: Timing) -> list[str]:
    if not timing.kernels:
        return [f"The profiler saw no kernels with {name}, so the time is not split."]
    notes = []
    # Not by the host's time, which includes waits for the GPU if the queue of launches is full.
    busy = sum(each.us for each in timing.kernels) / 1e3 / statistics.median(timing.samples_ms)
    if busy < _BUSY_SHARE:
        notes.append(
            f"With {name} the host sets the pace: the GPU works for {busy:.0%} of the time. "
            'Try mode="reduce-overhead".'
        )
    if name == "fx_fusion" and not clocks.any_ours(timing.kernels):
        notes.append(_NOTHING_FUSED)
    return notes
