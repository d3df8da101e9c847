"""Whether generated code overwrites a value that another step wants.

The code itself cannot say which value a read is for, as the old and the new one share a name. The
same graph with `config.inplace` off can: there, whatever reads an op's input wants its old value.
"""

from collections import Counter, defaultdict

import torch
from fake_cuda.rig import generate
from fake_cuda.steps import steps_of

import fx_fusion

_CALLER = -1


def check_writes(function, *args, **kwargs):
    """The ops that write in place, and those of them whose input has another reader."""
    sources = generate(function, *args, **kwargs)
    with fx_fusion.config.patch(inplace=False):
        functional = generate(function, *args, **kwargs)
    twins, wrong = Counter(), Counter()
    for source, twinless in zip(sources, functional, strict=True):
        own = Counter(_key(x) for x in steps_of(source) if x.inputs and x.name.endswith("_"))
        steps = steps_of(twinless)
        twins += own
        wrong += own - Counter(_key(x) for x in steps if x.inputs and _is_only_reader(x, steps))
    return tuple([f"{name}_" for name, *_ in each.elements()] for each in (twins, wrong))


def _key(step):
    return step.name.removesuffix("_"), step.form, *(x.tensor.shape for x in step.inputs)


def _is_only_reader(own, steps):
    """Of each byte of its inputs, from the write that made it until the next one."""
    sizes = {x.storage: x.tensor.untyped_storage().nbytes() for x in own.inputs}
    writers = {storage: torch.full((size,), _CALLER) for storage, size in sizes.items()}
    wanted, others = defaultdict(list), defaultdict(list)
    for number, step in enumerate(steps):
        for x in (each for each in step.reads if each.storage in sizes):
            found = wanted if step is own and any(x is each for each in own.inputs) else others
            # A value is a byte's place, and the step that wrote it.
            found[x.storage].append(writers[x.storage][x.bytes] * sizes[x.storage] + x.bytes)
        for x in (each for each in step.writes if each.storage in sizes):
            writers[x.storage][x.bytes] = number
    return not any(
        (values < 0).any() or any(torch.isin(values, each).any() for each in others[storage])
        for storage in wanted
        for values in wanted[storage]
    )
