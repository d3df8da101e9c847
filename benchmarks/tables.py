"""Renders results as Markdown tables: `python -m benchmarks.tables FILE.json`."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.case import Row

# key: heading and format, in the order shown
COLUMNS = {
    "case": ("Case", ""),
    "use": ("Use", ""),
    "variant": ("Variant", ""),
    "mb": ("MB", ".1f"),
    "us": ("µs", ".1f"),
    "host_us": ("Host µs", ".1f"),
    "host_ratio": ("Host ÷ Inductor's", ".3f"),
    "step_ms": ("Step ms", ".1f"),
    "steps_ms": ("Steps ms", ".0f"),
    "decode_ms": ("Decode ms", ".0f"),
    "run_ms": ("Run ms", ".0f"),
    "glue_us": ("Glue µs", ".0f"),
    "speedup": ("Inductor ÷ this", ".3f"),
    "target": ("Target", ".2f"),
    "of_roof": ("Of the roof", ".1%"),
    "floor_us": ("Floor µs", ".1f"),
    "times_the_floor": ("Times the floor", ".2f"),
    "same_codes": ("Codes as eager's", ".1%"),
    "matmul_us": ("Matmul µs", ".0f"),
    "attention_us": ("Attention µs", ".0f"),
    "total_us": ("Total µs", ".0f"),
    "launches": ("Launches", ""),
    "fused": ("Our kernel", ""),
    "peak_mib": ("Peak MiB", ".1f"),
    "error": ("Error", ".2e"),
    "error_ratio": ("Worst error ÷ Inductor's", ".2f"),
    "gradient_ratio": ("The same of gradients", ".2f"),
    "from_eager": ("From eager", ".2e"),
    "cold_s": ("Cold compile s", ".1f"),
    "warm_s": ("Warm compile s", ".1f"),
    "pre_pass_s": ("Rewrite s", ".2f"),
    "post_pass_s": ("In-place pass s", ".2f"),
    "of_compile": ("Of the compile", ".1%"),
    "failed": ("Failed", ""),
}


def cell(row: Row, key: str) -> str:
    value = row.get(key)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if key == "failed" and value:
        lines = value.strip().splitlines()
        return next((line for line in reversed(lines) if "Error" in line), lines[-1])[:100]
    return "" if value is None else format(value, COLUMNS[key][1])


def table(rows: list[Row]) -> str:
    keys = [key for key in COLUMNS if any(cell(row, key) for row in rows)]
    lines = [[COLUMNS[key][0] for key in keys], *([cell(row, key) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def render(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    parts = [f"{report['card']}; {versions}; {report['date']}", f"`{report['command']}`"]
    for suite in dict.fromkeys(row["suite"] for row in report["rows"]):
        parts += [f"### {suite}", table([row for row in report["rows"] if row["suite"] == suite])]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(render(json.loads(Path(sys.argv[1]).read_text())))
