"""Compiles one unmodified FLUX block, with random weights, and shows what fx_fusion made of it."""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxTransformerBlock
from torch.utils._pytree import tree_map_only

import fx_fusion

HEAD = 128
Inputs = dict[str, Any]


def flux_block(heads: int, image: int, text: int, dtype: torch.dtype) -> tuple[Any, Inputs]:
    width = heads * HEAD
    block = FluxTransformerBlock(width, heads, HEAD).to(dtype).eval()
    positions = torch.randint(64, (text + image, 3))
    return block, {
        "hidden_states": torch.randn(1, image, width, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, text, width, dtype=dtype),
        "temb": torch.randn(1, width, dtype=dtype),
        "image_rotary_emb": FluxPosEmbed(10000, [16, 56, 56])(positions),
    }


def error(got: tuple[torch.Tensor, ...], want: tuple[torch.Tensor, ...]) -> float:
    ours, exact = torch.cat(got, dim=1).float(), torch.cat(want, dim=1)
    return ((ours - exact).norm() / exact.norm()).item()


def microseconds(run: Callable[..., Any], inputs: Inputs, calls: int = 10) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run(**inputs)  # keeps the card busy while the timed calls are queued
    start.record()
    for _ in range(calls):
        run(**inputs)
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / calls


def time_on_the_gpu() -> None:
    with torch.device("cuda"):
        block, inputs = flux_block(heads=24, image=4096, text=512, dtype=torch.bfloat16)
    print(fx_fusion.explain(block, **inputs), end="\n\n")

    exact = copy.deepcopy(block).float()(**tree_map_only(torch.Tensor, torch.Tensor.float, inputs))
    runs = {name: torch.compile(block, backend=name) for name in ("inductor", "fx_fusion")}
    errors = {name: error(run(**inputs), exact) for name, run in runs.items()}
    # The two take turns, because a card slows down as it warms.
    rounds = [{name: microseconds(run, inputs) for name, run in runs.items()} for _ in range(15)]
    print(f"One block at 1024 × 1024 on {torch.cuda.get_device_name()}:")
    for name in runs:
        time = statistics.median(each[name] for each in rounds)
        print(f"  {name:10}{time:6.0f} µs, error against float32 {errors[name]:.2e}")


def check_on_the_cpu() -> None:
    block, inputs = flux_block(heads=2, image=64, text=16, dtype=torch.float32)
    print(fx_fusion.explain(block, **inputs), end="\n\n")

    with fx_fusion.config.patch(devices=("cpu",)):
        got = torch.compile(block, backend="fx_fusion")(**inputs)
    want = block(**inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    print("There is no GPU here, so no kernel ran and nothing was timed.")
    print(f"On the reference ops the rewritten graph matches eager, to {error(got, want):.1e}.")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        time_on_the_gpu() if torch.cuda.is_available() else check_on_the_cpu()
