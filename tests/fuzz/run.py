"""Compares fx_fusion with eager on random programs, and prints those that it alone gets wrong.

    python tests/fuzz/run.py --programs 3000 --seed 1 --jobs 16 --device cuda --minutes 9

A program is named program_SEED_GRAPH_NUMBER. `--only NAME` runs it again by itself.
Programs that only fail as one graph are named together, with commas between them.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from compare import CRASH
from generate import program_named, random_programs
from judge import judge
from shrink import shrink
from worker import Worker, use_quick_settings


class Tally:
    """Prints verdicts as they come, and counts them."""

    def __init__(self, show_excused):
        self.counts, self._ops = Counter(), Counter()
        self._show_excused, self._began = show_excused, time.monotonic()

    def add(self, verdicts):
        for verdict in verdicts:
            self._ops.update(verdict.fused)
            self.counts.update(
                programs=len(verdict.programs),
                fused=bool(verdict.fused),
                failed=bool(verdict.faults),
                excused=bool(verdict.excused) and not verdict.faults,
                crashed=CRASH in verdict.excused,
            )
            if verdict.faults:
                _show("FAILED", verdict.programs, verdict.faults)
            elif verdict.excused and self._show_excused:
                _show("LET OFF", verdict.programs, verdict.excused)
        print(f"[{time.monotonic() - self._began:4.0f} s] {self}", flush=True)

    def __str__(self):
        return (
            "{programs} programs, {fused:d} with a fused op, {failed:d} failed; "
            "{excused:d} let off, as stock Inductor is wrong alike ({crashed:d} of them crash it)"
        ).format_map(self.counts)

    @property
    def ops(self):
        return ", ".join(f"{op} in {count}" for op, count in self._ops.most_common()) or "none"


def _show(heading, programs, differences):
    print(f"\n{heading}: {','.join(program.name for program in programs)}")
    print(*(f"# {place}: {why}" for place, why in differences.items()), sep="\n")
    print(*(program.source for program in programs), sep="\n")


def fuzz(options):
    tally, lock, graphs = Tally(options.show_let_off), threading.Lock(), _graphs(options)
    deadline = time.monotonic() + 60 * options.minutes
    stop = threading.Event()

    def next_graph():
        with lock:
            return None if stop.is_set() or time.monotonic() > deadline else next(graphs, None)

    def judged(programs, compare):
        for verdict in judge(programs, compare):
            can_shrink = verdict.faults and len(verdict.programs) == 1
            wanted = options.shrink and time.monotonic() < deadline
            yield shrink(verdict, compare) if can_shrink and wanted else verdict

    def job():
        with contextlib.closing(Worker(options.device)) as worker:
            while programs := next_graph():
                verdicts = list(judged(programs, worker.compare))
                with lock:
                    tally.add(verdicts)

    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for future in [pool.submit(job) for _ in range(options.jobs)]:
                future.result()
        finally:
            stop.set()
    return tally


def _graphs(options):
    if options.only:
        yield from (list(map(program_named, names.split(","))) for names in options.only)
        return
    for graph, done in enumerate(range(0, options.programs, options.batch)):
        count = min(options.batch, options.programs - done)
        yield random_programs(options.seed, graph, count, training=options.training)


def _parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--programs", type=int, default=200)
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="processes that compile")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--minutes", type=float, default=float("inf"), help="start no graph after this long")
    add("--batch", type=int, default=8, help="programs to compile as one graph")
    add("--training", action="store_true", help="give every program gradients")
    add("--only", nargs="+", metavar="NAME", help="run just these programs; A,B are one graph")
    add("--shrink", action="store_true", help="drop the statements that a failure does not need")
    add("--show-let-off", action="store_true", help="also print what stock Inductor gets wrong")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    return options


def main(arguments=None):
    options = _parse(arguments)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(
        prefix="fx_fusion_fuzz_", ignore_cleanup_errors=True
    ) as folder:
        use_quick_settings(folder)
        tally = fuzz(options)
    counts, seconds = tally.counts, sum(os.times()[:4])
    print(f"\nFused ops: {tally.ops}")
    print(f"{seconds / max(counts['programs'], 1):.2f} CPU-seconds a program")
    print(f"torch {torch.__version__} on {options.device}, seed {options.seed}: {tally}")
    # With a broken toolchain all would be let off, and that is no pass.
    return int(counts["failed"] > 0 or counts["crashed"] == counts["programs"])


if __name__ == "__main__":
    sys.exit(main())
