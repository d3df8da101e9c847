"""Runs cases in worker processes, which compile side by side and take turns to time."""

import gc
import multiprocessing
import os
import time
import traceback
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait

import torch

from benchmarks import measure
from benchmarks.case import Case, Row, Settings, Steps

WAVE_SECONDS = 120  # then what is ready gets timed, so that a long run has results early

Result = tuple[Case, dict[str, Row] | str]  # rows, or what went wrong


def _start_profiler(name: str, settings: Settings) -> Steps:
    """That takes seconds, which all workers spend side by side."""
    measure.kernels(partial(torch.ones, 1, device=settings.device), settings.device)
    yield {}


_PROFILER = Case("", "", _start_profiler)


def _serve(pipe: Connection, settings: Settings) -> None:
    """Runs the next step of each case that it is sent."""
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    # Cases share functions, and past this limit Dynamo would quietly run them eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    started: dict[Case, Steps] = {}
    while True:
        case = pipe.recv()
        reply: dict[str, Row] | str | None
        try:
            steps = case.steps(case.name, replace(settings, use=case.use))
            reply = next(started.setdefault(case, steps))
        except Exception:
            reply = traceback.format_exc()
        if reply is None:
            gc.collect()  # compiling leaves tensors in cycles
        else:
            del started[case]
        if settings.device == "cuda":
            torch.cuda.synchronize()  # raises if the context is broken, which ends this worker
            torch.cuda.empty_cache()
        pipe.send(reply)


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()
        self.ready: list[Case] = []

    def start(self, case: Case) -> None:
        self.case, self.since = case, time.monotonic()
        if self.process.is_alive():
            self.pipe.send(case)

    def finish(self, timeout: float) -> dict[str, Row] | str | None:
        try:
            if self.pipe.poll(max(0.0, self.since + timeout - time.monotonic())):
                return self.pipe.recv()
            problem = f"no answer in {timeout:.0f} s"
        except (EOFError, OSError):
            problem = "its worker died"
        self.stop()
        return problem

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run(cases: Sequence[Case], settings: Settings, jobs: int, timeout: float) -> Iterator[Result]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    todo = deque(cases)
    workers: list[_Worker] = []
    try:
        while todo:
            workers = [_Worker(settings) for _ in range(min(jobs, len(todo)))]
            yield from _compile(workers, todo, timeout)
            while any(worker.ready for worker in workers):
                for worker in workers:
                    yield from _time(worker, todo, timeout)
                going_on = [worker for worker in workers if worker.ready]
                for worker in going_on:
                    worker.start(_PROFILER)
                for worker in going_on:
                    worker.finish(timeout)
            for worker in workers:
                worker.stop()
    finally:
        for worker in workers:
            worker.stop()


def _time(worker: _Worker, todo: deque[Case], timeout: float) -> Iterator[Result]:
    """Runs the next step of each of the worker's cases."""
    cases, worker.ready = worker.ready, []
    for case in cases:
        if not worker.process.is_alive():  # another case brought it down
            todo.append(case)
            continue
        worker.start(case)
        if (reply := worker.finish(timeout)) is None:
            worker.ready.append(case)
        else:
            yield case, reply
            if case.own_process:
                worker.stop()


def _compile(workers: list[_Worker], todo: deque[Case], timeout: float) -> Iterator[Result]:
    """Runs first steps, and returns when no worker is using the GPU."""
    idle, busy = list(workers), list[_Worker]()
    closes = time.monotonic() + WAVE_SECONDS
    while True:
        while todo and idle and time.monotonic() < closes:
            busy.append(idle.pop(0))
            busy[-1].start(todo.popleft())
        if not busy:
            return
        answered = wait([worker.pipe for worker in busy], timeout=1)
        for worker in list(busy):
            case, seconds = worker.case, time.monotonic() - worker.since
            if worker.pipe not in answered and seconds < timeout:
                continue
            busy.remove(worker)
            if (reply := worker.finish(timeout)) is None:
                worker.ready.append(case)
                print(f"compiled {case.suite}/{case.title} in {seconds:.0f} s", flush=True)
            else:
                if case.own_process:
                    worker.stop()
                yield case, reply
            if worker.process.is_alive() and not case.own_process:
                idle.append(worker)
