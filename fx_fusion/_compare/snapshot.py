"""The state of a model and its inputs, to put back after a call has changed it."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_MUTABLE = (dict, list, set, deque)


class Snapshot:
    """Holds the containers, attributes, tensors and generators that the roots lead to.

    The values of tensors are copied to the host, but for those of parameters.
    """

    def __init__(self, model: Callable[..., Any], *inputs: Any) -> None:
        found = list(_reachable([model, *_captured_by(model), *inputs]))
        self.modules = [each for each in found if isinstance(each, nn.Module)]
        self.tensors = [each for each in found if isinstance(each, Tensor)]
        self._containers = [(each, _items(each)) for each in found if isinstance(each, _MUTABLE)]

        plain = [each for each in self.tensors if _has_plain_storage(each)]
        # Not their storage, which would stay alive beside the one that offloading makes.
        self._homes = [(each, each.device) for each in plain if isinstance(each, nn.Parameter)]
        self._layouts = [(x, x.detach()) for x in plain if not isinstance(x, nn.Parameter)]
        weights = {_address(each) for each, _ in self._homes}
        others = {_address(each): each for each in plain if _address(each) not in weights}
        memory = map(_bytes_under, others.values())
        self._values = [(each, each.to("cpu", copy=True)) for each in memory]

        generators = [torch.default_generator, *torch.cuda.default_generators]
        generators += [each for each in found if isinstance(each, torch.Generator)]
        self._generators = [(each, each.get_state()) for each in generators]

    def restore(self) -> bool:
        """Returns whether anything but a generator had changed."""
        for generator, state in self._generators:
            generator.set_state(state)
        refilled = [(each, items) for each, items in self._containers if not _holds(each, items)]
        for container, items in refilled:
            _refill(container, items)
        moved = [(each, was) for each, was in self._layouts if _layout(each) != _layout(was)]
        moved += [(each, each.to(home)) for each, home in self._homes if each.device != home]
        for tensor, was in moved:
            tensor.data = was
        written = [(each, was) for each, was in self._values if not each.cpu().equal(was)]
        for memory, was in written:
            memory.copy_(was)
        return bool(refilled or moved or written)


def _captured_by(model: Callable[..., Any]) -> list[Any]:
    """What a function such as `lambda x: net(x)` refers to."""
    function = inspect.unwrap(model) if inspect.isfunction(model) else None
    if not inspect.isfunction(function):
        return []
    names = inspect.getclosurevars(function)
    return [*names.nonlocals.values(), *names.globals.values()]


def _reachable(roots: list[Any]) -> Iterator[Any]:
    seen, pending = {}, list(roots)
    while pending:
        if id(each := pending.pop()) not in seen:
            seen[id(each)] = each  # held, so that its id is not used again
            pending.extend(_parts(each))
            yield each


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, (*_MUTABLE, tuple)):
        yield from value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield value.__self__
    if _has_state(value):
        yield vars(value)


def _has_state(value: Any) -> bool:
    """Classes, loggers, threads and the like are not the model's."""
    if isinstance(value, type | ModuleType | Tensor) or not hasattr(value, "__dict__"):
        return False
    package = str(type(value).__module__).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package == "torch"
    return isinstance(value, nn.Module | SimpleNamespace) or not is_library


def _items(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _holds(container: Iterable[Any], items: list[Any]) -> bool:
    return list(map(id, _items(container))) == list(map(id, items))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _has_plain_storage(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense


def _address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes_under(tensor: Tensor) -> Tensor:
    """Bytes compare equal whatever they stand for, and cover every view of the storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
