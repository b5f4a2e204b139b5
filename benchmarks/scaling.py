"""Simulates many threads on one core, by timing each worker's share of each launch alone.

A launch counts as its slowest share, plus a fixed cost if more than one worker takes part. What
Python adds to a step is counted whole. That leaves out memory bandwidth, which real cores share,
and work stealing, which evens their shares out.
"""

import argparse
import ctypes
import functools
import time
from unittest import mock

import numpy as np

import hetu_bn as ht
from benchmarks import report
from benchmarks.contestants import ours
from benchmarks.works import SEVEN
from cpu_links.jit import compiler, scheduler, team
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.table import Table

BARRIER = 2e-6  # seconds: about a dozen trips of a cache line between cores


def _timer():
    """time(function, record, phase, first, last, pieces, thread) runs a share, in nanoseconds."""
    code = Emitter(arguments=8)
    clock, function, record, phase, first, last, pieces, thread = code.arguments
    buffer = code.local(2)
    start = scheduler.now(code, clock, buffer)
    with code.loop(first, last) as piece:
        code.call(function, record, phase, piece.index, pieces, thread)
    source = code.source(scheduler.now(code, clock, buffer) - start)
    address = compiler.compile_function(source, lambda: source)
    timer = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 9)(address)
    return functools.partial(timer, team.system_functions()["clock"])


class Simulation:
    """Steps of one network, as planned for so many threads."""

    def __init__(self, work, threads):
        nodes, self._feeds = ours.graph(work)
        self.executor = ht.Executor(nodes, seed=0, num_threads=threads)
        self._time, self._steps, self._python = _timer(), [], []
        for _ in range(2):
            self.step()
        self._steps, self._python = [], []

    def step(self):
        shares, inside = {}, 0

        def walk(table):
            nonlocal inside
            start = time.perf_counter()
            for row in table.rows:
                if row.condition and not ctypes.c_int64.from_address(row.condition).value:
                    continue
                function, record, phase, pieces, workers, _ = row.words
                cuts = [pieces * worker // workers for worker in range(workers + 1)]
                shares[row] = [
                    self._time(function, record, phase, *cuts[i : i + 2], pieces, i) * 1e-9
                    for i in range(workers)
                ]
            inside += time.perf_counter() - start

        with mock.patch.multiple(Table, __call__=walk, uninterruptible=lambda t: lambda: walk(t)):
            start = time.perf_counter()
            self.executor.run(feed_dict=self._feeds)
            self._python.append(time.perf_counter() - start - inside)
        self._steps.append(shares)

    def launches(self):
        """The seconds of each launch. Each share counts with its least time, for the noise."""
        rows = (row for row in self._steps[0] if all(row in step for step in self._steps))
        return {
            row: np.min([step[row] for step in self._steps], 0).max() + BARRIER * (row.split[0] > 1)
            for row in rows
        }

    def seconds(self):
        return sum(self.launches().values()) + min(self._python)

    def real_seconds(self):
        start = time.perf_counter()
        self.executor.run(feed_dict=self._feeds)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    columns = "Work", "One thread, ms", "Two, real", "Two, simulated", f"{args.threads}, simulated"
    print(f"| {' | '.join(columns)} | Its memory |\n" + "|---" * 6 + "|")
    gains = []
    for work in SEVEN:
        teams, real = [Simulation(work, count) for count in (1, 2, args.threads)], []
        for _ in range(args.rounds):
            for each in teams:
                each.step()
            real.append([each.real_seconds() for each in teams[:2]])
        one, two, many = (each.seconds() for each in teams)
        memory = teams[2].executor.plan().peak_bytes / teams[0].executor.plan().peak_bytes
        alone, paired = np.min(real, 0)
        gains.append(one / many)
        ratios = " | ".join(
            f"{ratio:.2f}" for ratio in (alone / paired, one / two, one / many, memory)
        )
        print(f"| {work} | {one * 1e3:.0f} | {ratios} |", flush=True)
    print(*report.summary(gains), sep="\n")


if __name__ == "__main__":
    main()
