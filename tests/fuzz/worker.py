"""Compiles in a process of its own, so that a segmentation fault or a hang is one more outcome."""

import contextlib
import logging
import multiprocessing
import os
import resource

import torch
from compare import compare, crash

_PATIENCE_SECONDS = 300


class Worker:
    """`worker.compare` is `compare`, on one device."""

    def __init__(self, device):
        self._device, self._process = device, None

    def compare(self, programs, backend):
        if self._process is None:
            self._start()
        try:
            self._pipe.send((programs, backend, self._device))
            if self._pipe.poll(_PATIENCE_SECONDS):
                outcomes, is_healthy = self._pipe.recv()
                if not is_healthy:
                    self.close()
                return outcomes
            why = f"no answer in {_PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            self._process.join()
            why = f"the process ended with status {self._process.exitcode}"
        self.close()
        return [crash(why) for _ in programs]

    def close(self):
        if self._process is not None:
            self._pipe.close()
            self._process.join(timeout=10)
            self._process.kill()
            self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self._process = process
        # If it cannot even start, this raises. Otherwise every program would be let off.
        self._pipe.recv()


def use_quick_settings(folder):
    """The tests' own settings, for the workers that start from now on."""
    os.environ.update(
        FX_FUSION_CACHE_DIR=os.path.join(folder, "kernels"),
        TORCHINDUCTOR_CACHE_DIR=os.path.join(folder, "inductor"),
        TORCHINDUCTOR_VEC_ISA_OK="0",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        OMP_NUM_THREADS="1",
    )


def _serve(pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable(logging.ERROR)  # torch logs some errors before it raises them
    pipe.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            programs, backend, device = pipe.recv()
            pipe.send((compare(programs, backend, device), _is_healthy(device)))


def _is_healthy(device):
    """After an illegal access, every later CUDA call of a process fails."""
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False
