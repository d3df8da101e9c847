"""Runs the kernels' own source on the CPU, under the address and alignment sanitizers."""

import os
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from launches import Launches
from ninja_build import ninja, one_unit, tool

from fx_fusion._runtime.nvrtc import INCLUDE_DIR

HOST_DIR = Path(__file__).parent / "host"
# Checks by call, not inline, halve the time to compile.
SANITIZE = (
    "-fsanitize=address,alignment -fno-sanitize-recover=all "
    "--param asan-instrumentation-with-call-threshold=0"
)


class KernelFault(AssertionError):
    """A bad access, a divergent shuffle or barrier, or a race."""


class Rig:
    """A program that holds the kernels of `launches`."""

    def __init__(self, folder, launches, headers=INCLUDE_DIR):
        distinct = {launch.source: launch for launch in launches}
        self._numbers = {source: number for number, source in enumerate(distinct)}
        self._program = folder / "rig"
        names = [f"unit_{number}::kernel_{number}" for number in range(len(distinct))]
        source = (
            '#include "cuda_on_host.h"\n'
            + one_unit(distinct.values(), headers)
            + f"const Kernel kernels[] = {{{', '.join(f'entry<{n}>({n})' for n in names)}}};\n"
        )
        if not (file := folder / "kernels.cpp").exists() or file.read_text() != source:
            file.write_text(source)  # or ninja would build it again
        compiler = f"{tool('g++')} -std=c++17 -fno-exceptions -fno-strict-aliasing"
        includes = f"-I'{HOST_DIR}' -I'{headers}'"
        ninja(
            folder,
            [
                "rule compile",
                f"  command = {compiler} {SANITIZE} {includes} -c $in -o $out",
                "rule link",
                f"  command = {compiler} {SANITIZE} {includes} '{HOST_DIR}/launch.cpp' $in -o $out",
                "build kernels.o: compile kernels.cpp",
                "build rig: link kernels.o",
            ],
        )

    def running(self):
        """A context in which the fused ops run here."""
        return Launches(self.launch)

    def launch(self, launch, tensors):
        assert len(tensors) == launch.pointers
        buffers, places = _buffers(tensors)
        request = _numbers(launch.blocks, launch.threads, len(launch.words), *launch.words)
        request += _numbers(len(buffers))
        for buffer in buffers:
            request += _numbers(buffer.data_ptr() % 16, len(buffer)) + buffer.numpy().tobytes()
        request += _numbers(len(places), *(number for place in places for number in place))

        forwards, backwards = (
            self._run(_numbers(self._numbers[launch.source], order) + request) for order in (0, 1)
        )
        if forwards != backwards:
            raise KernelFault("a race: the result depends on the order in which threads run")
        reply = torch.frombuffer(bytearray(forwards), dtype=torch.uint8)
        for buffer, data in zip(buffers, reply.split([len(b) for b in buffers]), strict=True):
            buffer.copy_(data)

    def _run(self, request):
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:redzone=512"}
        done = subprocess.run(
            [self._program], input=request, capture_output=True, env=environment, timeout=120
        )
        if done.returncode:
            raise KernelFault(done.stderr.decode(errors="replace")[:4000])
        return done.stdout


@dataclass
class _Extent:
    storage: torch.UntypedStorage
    start: int
    end: int

    def as_bytes(self):
        whole = torch.empty(0, dtype=torch.uint8).set_(self.storage)
        return whole[self.start : self.end]


def _buffers(tensors):
    """The bytes of each storage that the tensors span, and each tensor's (buffer, offset).

    Cutting a storage down to that span puts a red zone right behind the last element.
    """
    extents = {}
    for tensor in filter(torch.numel, tensors):
        storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + (last + 1) * tensor.itemsize
        extent = extents.setdefault(storage.data_ptr(), _Extent(storage, start, end))
        extent.start, extent.end = min(extent.start, start), max(extent.end, end)
    buffers = {key: extent.as_bytes() for key, extent in extents.items()}

    def place(tensor):
        if tensor.numel() == 0:
            return -1, 0
        key = tensor.untyped_storage().data_ptr()
        return list(buffers).index(key), tensor.data_ptr() - buffers[key].data_ptr()

    return list(buffers.values()), [place(tensor) for tensor in tensors]


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)
