"""Loads one kernel and launches it, where NVRTC and the driver allow that."""

from __future__ import annotations

import abc
import functools
from typing import TYPE_CHECKING

import torch

from fx_fusion._runtime import refusals
from fx_fusion._runtime.program import Launch

if TYPE_CHECKING:
    from fx_fusion._runtime.driver import Launcher


class Submitter(abc.ABC):
    name: str  # of its header in `csrc/bodies`
    device: torch.device

    @abc.abstractmethod
    def launch(self) -> Launch: ...

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to write."""
        return False

    @functools.cached_property
    def launcher(self) -> Launcher | None:
        """None if it is idle, or if NVRTC or the driver refuses the kernel."""
        if self.is_idle:
            return None
        launch = self.launch()
        try:
            from fx_fusion._runtime.driver import Launcher  # imports CUDA, which a CPU torch lacks

            return Launcher(launch, self.device.index)
        except Exception as error:  # the bindings raise several unrelated types
            refusals.report(launch.name, error)
            return None

    def submit(self, pointers: list[int], *, from_anywhere: bool = False) -> bool:
        """False if no kernel was launched, and so the result is still to be computed."""
        if not (launcher := self.launcher):
            return False
        try:
            (launcher.submit_from_anywhere if from_anywhere else launcher.submit)(pointers)
        except RuntimeError as error:
            refusals.report(f"fx_fusion_{self.name}", error)
            return False
        return True
