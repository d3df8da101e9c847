"""From a seed to the programs of one graph."""

import random
from itertools import combinations

import op_rules
import site_rules
import torch
from compare import observe_eager, overlap
from draft import Draft
from program import Mode

_ATTEMPTS = 20


def random_programs(seed, graph, count, *, training=False):
    stem = "training" if training else "program"
    return [program_named(f"{stem}_{seed}_{graph}_{number}") for number in range(count)]


def program_named(name):
    """The name is the seed. Names that differ only in their last number have the same mode."""
    mode = _random_mode(random.Random(name.rpartition("_")[0]), name.startswith("training"))
    rng = random.Random(name)
    while True:
        with torch.set_grad_enabled(mode.gradients):
            program = _write(Draft(rng, mode), name)
        if program.outputs and _is_sound(program):
            return program


def _random_mode(rng, training):
    gradients = rng.random() < 0.15 or training
    # A backward is compiled for the strides that its forward saved, which sizes may change.
    sizes = rng.choices(["static", "marked", "dynamic"], [16, 10 if gradients else 2, 1])[0]
    return Mode(sizes, sites=rng.random() < 0.75, gradients=gradients, masks=rng.random() < 0.15)


def _write(draft, name):
    ops = op_rules.WEIGHTS | (op_rules.FOR_GRADIENTS if draft.mode.gradients else {})
    op_rules.activation(draft)
    _apply(draft, ops, draft.either(0, 1, 2))
    masked = draft.mode.masks and draft.attempt(op_rules.select_by_mask)
    for _ in range(draft.either(1, 1, 1, 1, 2)):
        focus = draft.pool[-1] if masked and draft.chance(0.7) else None
        _apply(draft, site_rules.WEIGHTS if draft.mode.sites else ops, 1, focus)
        if draft.mode.sites and draft.chance(0.25):
            _apply(draft, site_rules.READERS, 1, focus=draft.pool[-1])
        _apply(draft, op_rules.NEED_STRIDES, draft.either(0, 1), focus=draft.pool[-1])
        _apply(draft, ops, draft.either(0, 1, 2, 3))
    # A graph's output is safe from most rewrites, so some results leave only through a reader.
    for value in draft.unread():
        if draft.chance(0.5):
            draft.attempt(_read, value)
    if draft.chance(0.5):  # this one shows a write that should not have reached it
        draft.attempt(_read, draft.rng.choice(draft.pool))
    extra = [draft.rng.choice(draft.pool)] if draft.chance(0.2) else []
    if draft.chance(0.25):
        draft.attempt(Draft.again)
    return draft.finish(name, [*draft.unread(), *extra])


def _apply(draft, weights, count, focus=None):
    for _ in range(count):
        for rule in draft.rng.choices([*weights], [*weights.values()], k=_ATTEMPTS):
            if draft.attempt(rule, focus):
                break


def _read(draft):
    x = draft.pick()
    by_matmul = x.is_float and x.width and draft.chance(0.4)
    draft.let(op_rules.linear(draft, x, x.width) if by_matmul else f"{x} * 2")


def _is_sound(program):
    """A write may have spoilt what the backward needs, and eager's gradients may overlap too."""
    try:
        calls = observe_eager(program, "cpu")
    except RuntimeError:
        return False
    pairs = (pair for each in calls for pair in combinations(each.gradients.values(), 2))
    return not any(overlap(*pair) for pair in pairs)
