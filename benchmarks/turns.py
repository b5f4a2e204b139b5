"""Contestants in processes of their own, timed in turns."""

import importlib
import multiprocessing
import os
import statistics
import time

import numpy as np

CONTESTANTS = {
    "hetu_bn": ("ours", "default"),
    "onednn only": ("ours", "onednn"),
    "floor": ("ours", "floor"),
    "PyTorch": ("pytorch", "eager"),
    "PyTorch last": ("pytorch", "last"),
    "torch.compile": ("pytorch", "compile"),
    "JAX": ("jitted", ""),
    "ONNX Runtime": ("ort", ""),
    "OpenVINO": ("ov", ""),
}
# glibc then keeps what is freed. Otherwise PyTorch loses 10 to 40% of a step to page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
TURN_SECONDS = 0.15


def set_up(threads):
    """For the processes started from here on."""
    os.environ.update(KEEP_MEMORY, OMP_NUM_THREADS=str(threads))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def _serve(pipe, module, variant, threads):
    make = importlib.import_module(f"benchmarks.contestants.{module}").make
    step = None
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        if request == "time":
            pipe.send(_time(step))
        else:
            step = None  # frees the last one's memory first
            step = make(request, variant, threads)
            pipe.send(step and [np.array(value) for value in step() or () if value is not None])


def _time(step):
    step()  # wakes the threads and fills the caches
    times = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


class Field:
    def __init__(self, names, threads, contestants=CONTESTANTS):
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = {}, []
        for name in names:
            self.pipes[name], theirs = context.Pipe()
            arguments = theirs, *contestants[name], threads
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()

    def ask(self, name, request):
        self.pipes[name].send(request)
        return self.pipes[name].recv()

    def race(self, work, rounds, seconds=0):
        """For each contestant that takes part, its median in milliseconds in each round.

        More rounds follow until `seconds` have passed, since a few short ones see the machine at
        different speeds.
        """
        outputs = {name: self.ask(name, work) for name in self.pipes}
        for name, values in outputs.items():
            for got, want in zip(values, outputs["hetu_bn"], strict=True) if values else ():
                gap = np.abs(got - want).max() / np.abs(want).max()
                if not gap < 2e-3:
                    raise SystemExit(f"{work}: {name} differs from hetu_bn by {gap:.1e}")
        times = {name: [] for name, values in outputs.items() if values is not None}
        end = time.perf_counter() + seconds
        while len(times["hetu_bn"]) < rounds or time.perf_counter() < end:
            for name in times:
                time.sleep(0.05)  # lets the last contestant's threads stop spinning
                times[name].append(self.ask(name, "time"))
        return times

    def close(self):
        for pipe in self.pipes.values():
            pipe.close()
        for process in self.processes:
            process.join()
