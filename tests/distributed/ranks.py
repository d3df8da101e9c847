"""Two gloo ranks on loopback that stay up, and run whichever function they are sent."""

import faulthandler
import itertools
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

WORLD = 2
TIMEOUT = 120  # seconds


class Ranks:
    def __init__(self, folder):
        self._folder, self._processes, self._pipes = folder, [], []

    def run(self, function, *args):
        """What `function(*args)` returns on each rank. After a failure, new ranks take over."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        results = {}
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                for pipe in wait(pending, TIMEOUT) or pytest.fail("a rank hangs"):
                    results[pipe] = self._receive(self._pipes.index(pipe))
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _receive(self, rank):
        try:
            result, failure = self._pipes[rank].recv()
        except EOFError:
            process = self._processes[rank]
            process.join()
            failure = f"exit code {process.exitcode}\n{(self._files / f'{rank}.log').read_text()}"
        if failure:
            pytest.fail(f"rank {rank}: {failure}", pytrace=False)
        return result

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._files = Path(tempfile.mkdtemp(dir=self._folder))
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._files, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _give_gloo_one_thread():
    """With its usual two, all-gathers that overlap now and then crash, even in plain torch."""

    class Gloo(dist.ProcessGroupGloo):
        def __init__(self, store, rank, size, timeout, **_):
            options = self._Options()
            options._devices = [self.create_device(hostname="127.0.0.1")]
            options._threads, options._timeout = 1, timeout
            super().__init__(store, rank, size, options)

    dist.distributed_c10d.ProcessGroupGloo = Gloo  # `init_process_group` ignores gloo's options


def _serve(rank, files, pipe):
    faulthandler.enable((files / f"{rank}.log").open("w"))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    _give_gloo_one_thread()
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(files / "store"), WORLD),
        rank=rank,
        world_size=WORLD,
        timeout=timedelta(seconds=TIMEOUT),
    )
    for seed in itertools.count(rank, WORLD):
        function, args = pipe.recv()
        torch.manual_seed(seed)  # so that no two ranks hold the same values by chance
        torch._dynamo.reset()
        try:
            pipe.send((function(*args), None))
        except BaseException:  # pytest's own failures are no `Exception`
            pipe.send((None, traceback.format_exc(-8)))
