"""Start-up time and memory of the ResNet-20 step, each in a new process. Memory needs Linux."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.works import RESNET20


def _megabytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _child(module, variant, threads, batch, steps):
    make = importlib.import_module(f"benchmarks.contestants.{module}").make
    if not steps:
        make(RESNET20, variant, threads)()
        return time.time()
    # A tiny step first, so that loading libraries does not count.
    make(dataclasses.replace(RESNET20, shape=(4, 3, 32, 32)), variant, threads)()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    step = make(dataclasses.replace(RESNET20, shape=(batch, 3, 32, 32)), variant, threads)
    peaks, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        peaks.append(_megabytes("VmHWM") - before)
    return peaks[min(9, steps - 1)], peaks[-1], sorted(times)[steps // 2] * 1e3


def _in_new_process(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.footprint", json.dumps(arguments)]
    start = time.time()
    return json.loads(subprocess.check_output(command, env={**os.environ, **environment})), start


def startup(threads):
    with tempfile.TemporaryDirectory() as cache:
        arguments = "ours", "default", threads, 128, 0
        runs = [_in_new_process(*arguments, NUMBA_CACHE_DIR=cache) for _ in range(4)]
    cold, *warm = (end - start for end, start in runs)
    return [
        f"First ResNet-20 step: {cold:.1f} s cold, {sorted(warm)[1]:.1f} s with kernels cached."
    ]


def memory(threads):
    lines = [
        "| ResNet-20 step | Batch | MiB added | MiB at the end | Steps | ms |",
        "|---" * 6 + "|",
    ]
    for name, module, variant, batch, steps in [
        ("hetu_bn", "ours", "default", 128, 1000),
        ("PyTorch", "pytorch", "eager", 128, 10),
        ("PyTorch last", "pytorch", "last", 128, 10),
        ("hetu_bn", "ours", "default", 1280, 5),
    ]:
        (early, late, ms), _ = _in_new_process(module, variant, threads, batch, steps)
        lines.append(f"| {name} | {batch} | {early:.0f} | {late:.0f} | {steps} | {ms:.0f} |")
    return lines


if __name__ == "__main__":
    print(json.dumps(_child(*json.loads(sys.argv[1]))))
