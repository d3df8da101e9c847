"""Draws Inductor's glue against ours: `python -m benchmarks.chart IN.json OUT.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.case import title


def draw(report: dict[str, Any], path: Path) -> None:
    glue = {
        (title(row["case"], row.get("use", "bf16")), row["variant"]): row["glue_us"]
        for row in report["rows"]
        if "glue" in row
    }
    names = [name for name, variant in glue if variant == "ours" and (name, "inductor") in glue]
    names.sort(key=lambda name: glue[name, "ours"] / glue[name, "inductor"])

    figure = Figure(figsize=(7.5, 1.2 + 0.33 * len(names)), layout="constrained")
    axes = figure.subplots()
    for variant, label, offset, color in (
        ("inductor", "torch.compile", -0.2, "#b8bec6"),
        ("ours", "fx_fusion", 0.2, "#1f6feb"),
    ):
        # As shares, since one block's glue is ten times another's.
        shares = [glue[name, variant] / glue[name, "inductor"] for name in names]
        places = [index + offset for index in range(len(names))]
        bars = axes.barh(places, shares, height=0.38, color=color, label=label)
        labels = [f"{glue[name, variant]:,.0f} µs" for name in names]
        if variant == "ours":
            labels = [f"{us} ({1 / share:.2f}×)" for us, share in zip(labels, shares, strict=True)]
        axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(f"Time outside matmul and attention ({report['card']})", loc="left")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "fx_fusion"}):  # the same data, the same file
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
