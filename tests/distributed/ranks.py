"""Two gloo ranks on loopback that stay up, and run whichever function they are sent."""

import itertools
import multiprocessing
import os
import socket
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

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
                    results[pipe], failure = pipe.recv()
                    if failure:
                        pytest.fail(f"rank {self._pipes.index(pipe)}: {failure}", pytrace=False)
        except BaseException:
            self.stop()
            raise
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = os.path.join(tempfile.mkdtemp(dir=self._folder), "store")
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(rank, store, pipe):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, WORLD),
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
        except Exception:
            pipe.send((None, traceback.format_exc(-8)))
