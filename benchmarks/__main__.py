"""Times fx_fusion beside stock torch.compile, and checks values in the same run."""

import argparse
import json
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import date
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    backward,
    block_scales,
    blocks,
    compile_time,
    decoders,
    host,
    launch,
    models,
    peers,
    pipelines,
    pool,
    sites,
    tables,
    variants,
)
from benchmarks.case import Case, Row, Settings, title
from benchmarks.uses import USES

# Each group has workers of its own. Slow cases come first.
GROUPS = [
    [Case("blocks", name, blocks.steps) for name in blocks.BLOCKS]
    + [Case("sites", name, sites.steps) for name in sites.SITES]
    + [Case("block_scales", name, block_scales.steps) for name in block_scales.CASES]
    + [Case("backward", name, backward.steps) for name in backward.CASES]
    + [Case("sweep", name, sites.steps) for name in sites.SWEEP],
    [Case("host", name, host.steps, own_process=True) for name in host.HOST]
    + [Case("host", name, launch.steps, own_process=True) for name in launch.LAUNCHES],
    [Case("models", name, models.steps, own_process=True) for name in models.MODELS],
    [Case("decoders", name, decoders.steps, own_process=True) for name in decoders.DECODERS]
    + [Case("pipelines", name, pipelines.steps, own_process=True) for name in pipelines.PIPELINES],
    [Case("compile", name, compile_time.steps, own_process=True) for name in compile_time.DEPTHS],
]
CASES = [case for group in GROUPS for case in group]
SUITES = list(dict.fromkeys(case.suite for case in CASES))
SUITES_WITH_USES = ("blocks", "models")
VARIANTS = ["default", "all", *variants.NAMES, *peers.PEERS, "op", "op_in_place"]
PACKAGES = "triton diffusers transformers torchao comfy-kitchen liger-kernel flashinfer-python"
TIMES = ("us", "glue_us", "host_us", "step_ms", "run_ms")  # a speed-up is of the first there is


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: sites blocks)")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="cases; * is a wildcard")
    add("--variants", nargs="+", default=["default"], choices=VARIANTS)
    add("--use", nargs="+", default=["bf16"], choices=USES, help="for blocks and models")
    add("--cuda-graphs", action="store_true", help="replay each block of a model, in all variants")
    add("--json", type=Path, metavar="FILE", help="rewritten after every case")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="worker processes")
    add("--timeout", type=float, default=900, help="seconds that a case may compile, or time")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--tiny", action="store_true", help="tiny shapes, for a smoke test")
    add("--list", action="store_true", help="name the cases and stop")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}: expected any of {', '.join(SUITES)}")
    cases = [case for case in CASES if case.suite in (args.suites or ("sites", "blocks"))]
    for pattern in args.only:
        if not any(fnmatch(case.name, pattern) for case in cases):
            parser.error(f"no case in these suites matches {pattern}: see --list")
    if args.cuda_graphs and args.device != "cuda":
        parser.error("--cuda-graphs needs --device cuda")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if args.device == "cuda" and not args.list and not torch.cuda.is_available():
        parser.error("no CUDA device: `--device cpu --tiny` runs a smoke test")
    return args, [case for case in cases if any(fnmatch(case.name, each) for each in args.only)]


def in_each_use(cases: list[Case], uses: list[str]) -> list[Case]:
    return [
        replace(case, use=use)
        for case in cases
        for use in (dict.fromkeys(uses) if case.suite in SUITES_WITH_USES else [case.use])
    ]


def empty_report(device: str) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__)}
    for name in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else "CPU, no kernel ran",
        "versions": versions,
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "date": date.today().isoformat(),
        "rows": [],
    }


def labelled(case: Case, result: dict[str, Row] | str) -> list[Row]:
    by_variant: dict[str, Row] = {"": {"failed": result}} if isinstance(result, str) else result
    baseline, rows = by_variant.get("inductor", {}), []
    for variant, row in by_variant.items():
        times = ("total_us",) if case.suite == "decoders" else TIMES  # its convolutions change too
        key = next((key for key in times if key in baseline), "")
        if row.get(key):
            row["speedup"] = baseline[key] / row[key]
        use = {"use": case.use} if case.suite in SUITES_WITH_USES else {}
        rows.append({"suite": case.suite, "case": case.name, **use, "variant": variant} | row)
    return rows


def show_progress(row: Row) -> None:
    keys = (*TIMES, "speedup", "of_roof", "error", "cold_s")
    figures = " ".join(f"{key}={tables.cell(row, key)}" for key in keys if key in row)
    name = title(row["case"], row.get("use", "bf16"))
    print(f"{row['suite']}/{name} {row['variant']}:", row.get("failed", figures), flush=True)


def main() -> int:
    args, cases = parse()
    if args.list:
        print("\n".join(f"{case.suite} {case.name}" for case in cases))
        return 0
    settings = Settings(args.device, args.tiny, tuple(args.variants), args.cuda_graphs)
    report = empty_report(args.device)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    order = {(case.suite, case.name): index for index, case in enumerate(cases)}
    for group in GROUPS:
        chosen = in_each_use([case for case in group if case in cases], args.use)
        for case, result in pool.run(chosen, settings, args.jobs, args.timeout):
            for row in labelled(case, result):
                show_progress(row)
                report["rows"].append(row)
            report["rows"].sort(
                key=lambda row: (row.get("use", ""), order[row["suite"], row["case"]])
            )
            if args.json:  # replaced whole, so that a kill never leaves half a file
                draft = args.json.with_name(args.json.name + ".tmp")
                draft.write_text(json.dumps(report, indent=1) + "\n")
                draft.replace(args.json)
    print("\n" + tables.render(report))
    return int(any("failed" in row for row in report["rows"]))


if __name__ == "__main__":
    sys.exit(main())
