"""Whatever its form string says, an op runs or refuses, and none of the string becomes CUDA."""

import random
from collections import Counter

import pytest
import torch
from form_strings import MARK, VALID, invented, mutated, tensors_for

import fx_fusion  # noqa: F401
from fx_fusion._forms import codec
from fx_fusion._library.family import Op

pytestmark = pytest.mark.filterwarnings(
    "ignore::SyntaxWarning", "ignore:invalid:DeprecationWarning"
)

STRINGS_A_SEED = 3000


@pytest.fixture
def sources(monkeypatch):
    """The CUDA source that each call would have compiled on a GPU."""
    make_plan, sources = Op.plan, []

    def plan(*args):
        made = make_plan(*args)
        sources.append(made[0].launch().source)
        return made

    monkeypatch.setattr(Op, "plan", plan)
    return sources


def fate_of(op, count, tensors, text, sources):
    before = [tensor.clone() for tensor in tensors]
    sources.clear()
    try:
        getattr(torch.ops.fx_fusion, op)(tensors[:count], tensors[count:], text)
    except (ValueError, TypeError):
        return "refused" if all(map(torch.equal, tensors, before)) else "wrote, and then refused"
    except Exception as error:
        return f"raised {type(error).__name__}"
    (source,) = sources
    if MARK in source:
        return "reached the CUDA source"
    read_only = slice(count if op.endswith("_") else 0, None)
    is_intact = all(map(torch.equal, tensors[read_only], before[read_only]))
    return "ran" if is_intact else "wrote to what it should only read"


@pytest.mark.parametrize("twin", ["", "_"])
@pytest.mark.parametrize(("op", "count", "text"), VALID, ids=range(len(VALID)))
def test_the_strings_are_valid_before_they_are_mutated(op, count, text, twin, sources):
    assert fate_of(op + twin, count, tensors_for(text), text, sources) == "ran"


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed else ()) for seed in range(10)]
)
def test_a_random_string_runs_or_is_refused(seed, sources):
    rng, fates, shortest = random.Random(seed), Counter(), {}
    for _ in range(STRINGS_A_SEED):
        op, count, valid = rng.choice(VALID)
        text = (mutated if rng.random() < 0.9 else invented)(rng, valid)
        fate = fate_of(op + rng.choice(["", "_"]), count, tensors_for(valid), text, sources)
        fates[fate] += 1
        shortest[fate] = min(text, shortest.get(fate, text), key=len)
    assert not {fate: text for fate, text in shortest.items() if fate not in ("ran", "refused")}
    assert fates["ran"] > STRINGS_A_SEED / 20


def test_an_l2_eps_past_the_range_of_float32(sources):
    text = "x -> NormRope((Joined((Heads(x, Norm('l2', 1e39)),), float32),))"
    assert fate_of("norm_rope", 1, tensors_for(text), text, sources) == "ran"


def test_a_field_that_goes_unchecked_is_caught(monkeypatch, sources):
    monkeypatch.setattr(codec, "_check_fields", lambda form: None)
    text = f"x -> NormRope((Joined((Heads(x, None, None, 'true /* {MARK} */'),), float32),))"
    assert fate_of("norm_rope", 1, tensors_for(text), text, sources) == "reached the CUDA source"
