"""Several compilations of one model, which share its weights and stand in for the user's own."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fx_fusion._torch import dry_run

_Change = tuple[MutableMapping[str, Any], str, Any]


class Compiled:
    """`model` under `backend`: each of `blocks` by itself, or whole if there are none.

    The code belongs to a function of ours, so that Dynamo can drop it and keep the user's.
    """

    def __init__(
        self, model: Callable[..., Any], blocks: Sequence[nn.Module], backend: Callable[..., Any]
    ) -> None:
        # Dynamo shares code between equal backends, and no two partials are equal.
        compiled = dry_run.compile_apart(_call, partial(backend))
        self._model = model if blocks else partial(compiled, model)
        self._changes = [(vars(x), "_compiled_call_impl", partial(compiled, x)) for x in blocks]

    @contextlib.contextmanager
    def installed(self) -> Iterator[Callable[..., Any]]:
        with _changed(self._changes):
            yield self._model


def _call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Not `__call__`: after a graph break, it would come back here.
    call = model._call_impl if isinstance(model, nn.Module) else model
    return call(*args, **kwargs)


def repeated_blocks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that `compile_repeated_blocks` of diffusers would compile."""
    blocks = (
        block
        for owner in modules
        if (names := getattr(owner, "_repeated_blocks", None))
        for block in owner.modules()
        if type(block).__name__ in names
    )
    return list(dict.fromkeys(blocks))


def unwrapped(model: Any) -> Any:
    """What `torch.compile` was given, or else `model` itself."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return unwrapped(model._orig_mod)
    is_wrapper = inspect.isfunction(model) and not getattr(model, "_torchdynamo_disable", False)
    return torch._dynamo.eval_frame.innermost_fn(model) if is_wrapper else model


def uncompiled(modules: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Sets aside the user's `module.compile()`, compiled submodules and compiled `forward`s."""
    changes: list[_Change] = []
    for module in modules:
        attributes = vars(module)
        if attributes.get("_compiled_call_impl"):
            changes.append((attributes, "_compiled_call_impl", None))
        if "forward" in attributes:
            changes.append((attributes, "forward", unwrapped(module.forward)))
        children = module._modules
        changes += [(children, name, unwrapped(child)) for name, child in children.items()]
    return _changed([(owner, key, new) for owner, key, new in changes if owner[key] is not new])


@contextlib.contextmanager
def _changed(changes: Sequence[_Change]) -> Iterator[None]:
    before = [(owner, key, key in owner, owner.get(key)) for owner, key, _ in changes]
    try:
        for owner, key, value in changes:
            owner[key] = value
        yield
    finally:
        for owner, key, was_there, value in before:
            if was_there:
                owner[key] = value
            else:
                owner.pop(key, None)
