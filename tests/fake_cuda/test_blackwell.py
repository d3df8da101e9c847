"""Real blocks under torchao's MXFP8 and NVFP4 configs, in the code that Blackwell would get."""

from functools import partial
from unittest import mock

import pytest
import torch
from fake_cuda.rig import fake, generate, needs_a_cuda_build, on_card
from fake_cuda.steps import steps_of

from benchmarks import blocks, uses

pytestmark = [needs_a_cuda_build, pytest.mark.slow]
pytest.importorskip("torchao")


def config_of(kind):
    from torchao.prototype import mx_formats as mx

    if kind == "mxfp8":
        return mx.MXDynamicActivationMXWeightConfig()
    return mx.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False)


@torch.no_grad()
def code_of(name, kind, has_adapters=False):
    from torchao.prototype.mx_formats import inference_workflow, mx_tensor
    from torchao.quantization import quantize_

    block, args, kwargs = blocks.load(name, "cpu", tiny=True)
    layers = uses.token_layers([block], partial(block, *args, **kwargs), uses.FEWEST_TINY_TOKENS)
    if has_adapters:
        uses.add_adapters(block, layers)
    is_blackwell = {"is_sm_at_least_100": lambda: True}
    with (
        mock.patch.multiple(inference_workflow, **is_blackwell),
        mock.patch.multiple(mx_tensor, **is_blackwell),
    ):
        quantize_(block, config_of(kind), lambda layer, _: layer in layers)
        (code,) = generate(fake(block), *fake(args), **fake(kwargs))
    return code, len(layers)


def summary_of(*case):
    """For each scaled matmul, what wrote its codes and its scales. Then the other steps' names."""
    code, layers = code_of(*case)
    steps, writers, quantisers = steps_of(code), {}, []
    for at, step in enumerate(steps):
        if step.name == "_scaled_mm":
            codes, weight, scales, weight_scales, *_ = (each.tensor for each in step.reads)
            torch._scaled_mm(codes, weight, scales, weight_scales, out_dtype=torch.bfloat16)
            with pytest.raises(RuntimeError, match="scal"):  # so that check can fail
                torch._scaled_mm(codes, weight, scales.flatten()[4:], weight_scales)
            first, second = (writers[step.reads[x].storage] for x in (0, 2))
            assert first == second and "swizzled=True" in steps[first].form
            quantisers.append((first, step.reads[0].storage))
        writers |= {each.storage: at for each in step.writes}
    assert len(quantisers) == layers
    of_inductor = (x for step in steps if step.name.startswith("triton") for x in step.writes)
    assert all(each.tensor.itemsize > 1 for each in of_inductor)
    return len(set(quantisers)), [step.name for step in steps]


# The inputs that each block quantises: Q, K and V share one, and in flux_single the MLP too.
INPUTS = {"flux_double": 8, "flux_single": 2, "qwen_image": 8, "wan22_5b": 7, "ltx2": 20}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(("arch", "kind"), [(100, "mxfp8"), (120, "nvfp4")])
def test_no_quantiser_is_left_to_inductor(arch, kind, name):
    assert on_card(arch, summary_of, name, kind)[0] == INPUTS[name]


@pytest.mark.parametrize(("arch", "kind"), [(120, "mxfp8"), (100, "nvfp4")])
def test_adapters_cost_no_pass(arch, kind):
    plain, adapted = (on_card(arch, summary_of, "flux_single", kind, x) for x in (False, True))
    assert adapted[0] == plain[0]
    assert sum("triton" in x for x in adapted[1]) == sum("triton" in x for x in plain[1])
