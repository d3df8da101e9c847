"""Our two passes against the whole cold compile of a narrow FLUX, as one graph."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.fx import Graph

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps
from benchmarks.workloads import FLUX

DEPTHS = {"flux_6": (2, 4), "flux_57": (19, 38), "flux_60": (20, 40)}  # double and single blocks


def _timed(graph_pass: Callable[[Graph], None], row: Row, column: str) -> Callable[[Graph], None]:
    def timed(graph: Graph) -> None:
        start = time.perf_counter()
        graph_pass(graph)
        row[column] = row.get(column, 0.0) + time.perf_counter() - start

    return timed


def steps(name: str, settings: Settings) -> Steps:
    device = settings.device
    depth = FLUX.layers(1) if settings.tiny else dict(zip(FLUX.depth, DEPTHS[name], strict=True))
    model, inputs = FLUX.load(depth, device, tiny=True)
    variants.warm_up_compiler(device)
    rows: dict[str, Row] = {}
    for variant in settings.pick(("ours",), ("inductor",)):
        with variants.attempt(rows, variant) as row, tempfile.TemporaryDirectory() as folder:
            variants.use_caches_in(Path(folder))
            options = variants.options(variant, device) | variants.UNCACHED
            for hook in ("pre", "post"):
                if (key := f"post_grad_custom_{hook}_pass") in options:
                    options[key] = _timed(options[key], row, f"{hook}_pass_s")
            compiled = torch.compile(model, fullgraph=True, dynamic=False, options=options)
            row["cold_s"] = measure.seconds(partial(compiled, **inputs), device)
            if variant == "ours":
                row["of_compile"] = (row["pre_pass_s"] + row["post_pass_s"]) / row["cold_s"]
    yield rows  # one core's work, so it needs no turn of its own
