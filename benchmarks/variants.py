"""The ways to compile a function."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.case import Row

OURS: dict[str, dict[str, bool]] = {
    "ours": {},
    "forced": {},
    "no_linear_gelu": {"linear_gelu": False},
    "no_adaln": {"adaln": False},
    "no_winograd": {"conv_winograd": False},
}
NAMES = ("eager", "inductor", "tuned", *OURS)
RUN_TRITON = "torch._inductor.runtime.triton_heuristics.CachingAutotuner.run"
UNCACHED: dict[str, Any] = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


def options(variant: str, device: str) -> dict[str, Any]:
    if variant not in OURS:
        return {"coordinate_descent_tuning": True} if variant == "tuned" else {}
    import fx_fusion

    with fx_fusion.config.patch(devices=(device,), **OURS[variant]):
        ours = fx_fusion.options()
    # No cache key knows of the patched policy. Other options also make Dynamo compile anew.
    return {**ours, **UNCACHED} if variant == "forced" else ours


def build(fn: Callable[..., Any], variant: str, device: str, *args: Any, **kwargs: Any) -> Any:
    return build_for(lambda run: run(*args, **kwargs), fn, variant, device)


def build_for(step: Callable[[Any], Any], fn: Callable[..., Any], variant: str, device: str) -> Any:
    """`fn` as `variant` runs it, compiled for the call that `step` makes of it, but not tuned."""
    if variant == "eager":
        return fn
    built = compiled(fn, variant, device)
    policy: AbstractContextManager[Any] = nullcontext()
    if variant == "forced":
        policy = mock.patch("fx_fusion._compiler.decide.why_slower", return_value=None)
    with policy, untuned():
        step(built)
    return built


def compiled(fn: Any, variant: str, device: str, dynamic: bool | None = False) -> Any:
    if variant == "eager":
        return fn
    return torch.compile(fn, dynamic=dynamic, options=options(variant, device))


def untuned() -> AbstractContextManager[Any]:
    """Runs no Triton kernel, so results are garbage.

    Each is tuned by its first run, which picks slow ones on a card that other workers are using.
    """
    return mock.patch(RUN_TRITON, lambda *args, **kwargs: None)


@contextmanager
def attempt(rows: dict[str, Row], variant: str) -> Iterator[Row]:
    """Gives a variant's row, and records a failure there, so that the other variants go on."""
    try:
        yield rows.setdefault(variant, {})
    except Exception:
        rows[variant] = {"failed": traceback.format_exc()}


def warmed_up(
    runs: dict[str, Callable[[], Any]], rows: dict[str, Row]
) -> dict[str, Callable[[], Any]]:
    """Gives each variant the first run that `build` left out, and keeps those that survive it."""
    for variant, run in runs.items():
        with attempt(rows, variant):
            run()
    return {variant: run for variant, run in runs.items() if "failed" not in rows[variant]}


def use_caches_in(folder: Path) -> None:
    """Moves this process's disk caches, and forgets what Inductor holds in memory."""
    from torch._inductor.utils import clear_caches

    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FX_FUSION_CACHE_DIR"):
        os.environ[name] = str(folder / name.lower())
    clear_caches()


def forget_tuning(folder: Path) -> None:
    """Has Inductor tune the kernels that it cached in `folder` again."""
    for choice in folder.rglob("*.best_config"):
        choice.unlink()
    torch.compiler.reset()


def warm_up_compiler(device: str) -> None:
    """Pays for a process's first compile, which would otherwise count against one variant."""
    torch.compile(lambda x: (x @ x).sin())(torch.ones(8, 8, device=device))
