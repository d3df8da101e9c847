"""Rewrites the table at the end of models.md. Run it from a checkout with the `models` extra."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

import fx_fusion

PAGE = Path(__file__).resolve().with_name("models.md")
MARKER = "<!-- make_models.py writes everything below this line. -->"
KINDS = ("norm_rope", "norm_only", "rope_only", "modulate", "residual_norm", "linear_gelu")


def models() -> Iterator[tuple[str, torch.nn.Module, dict[str, Any]]]:
    """The tiny instances that the tests use."""
    tests = PAGE.parent.parent / "tests"
    sys.path += [str(tests), str(tests / "patterns")]
    import more_models
    from zoo import ZOO

    for name in sorted({*ZOO, *more_models.MODELS}):
        if name in ZOO:
            yield name, *ZOO[name]("cpu", torch.bfloat16)
        else:
            yield name, *more_models.build(name, torch.bfloat16)


def table_row(name: str, model: torch.nn.Module, sites: Any, notes: list[str]) -> str:
    """Adds the reasons for declined sites to `notes`, and refers to them by number."""
    cells = [name, f"`{type(model).__name__}`"]
    for kind in KINDS:
        found = [site for site in sites if site.kind == kind]
        reasons = list(dict.fromkeys(site.reason for site in found if not site.fused))
        notes += [reason for reason in reasons if reason not in notes]
        numbers = ", ".join(str(notes.index(reason) + 1) for reason in reasons)
        fused = sum(site.fused for site in found)
        cells.append(f"{fused} of {len(found)} ({numbers})" if reasons else str(fused or ""))
    return f"| {' | '.join(cells)} |"


@torch.no_grad()
def main() -> None:
    header = f"| Model | Class | {' | '.join(f'`{kind}`' for kind in KINDS)} |"
    tables = {
        name: [header, "|---" * (2 + len(KINDS)) + "|"] for name in ("diffusers", "transformers")
    }
    notes: list[str] = []
    for name, model, inputs in models():
        model(**inputs)  # some models build their tables in the first call
        torch.compiler.reset()
        sites = fx_fusion.explain(model, **inputs).sites
        tables[type(model).__module__.split(".")[0]].append(table_row(name, model, sites, notes))
        print(name, file=sys.stderr)

    sections = [f"Traced with torch {torch.__version__.split('+')[0]}."]
    for library in (diffusers, transformers):
        sections += [
            f"## {library.__name__} {library.__version__}",
            "\n".join(tables[library.__name__]),
        ]
    numbered = (f"{number}. {note}" for number, note in enumerate(notes, start=1))
    sections += ["## Why a site is left to Inductor", "\n".join(numbered)]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    PAGE.write_text("\n\n".join([introduction + MARKER, *sections]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
