"""Start-up time and memory of a training step, each in a new process. Memory needs Linux."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.turns import KEEP_MEMORY
from benchmarks.works import GROUPS

WORKS = {work.name: work for work in GROUPS["training"]}


def _megabytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _child(module, variant, threads, name, steps):
    make = importlib.import_module(f"benchmarks.contestants.{module}").make
    if not steps:
        make(WORKS[name], variant, threads)()
        return time.time()
    # A tiny step first, so that loading libraries does not count.
    make(WORKS["ResNet-20"].at_batch(2), variant, threads)()
    if module == "pytorch":
        WORKS[name].weights()  # nor making the weights that it copies
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    step = make(WORKS[name], variant, threads)
    for _ in range(steps):
        step()
    return _megabytes("VmHWM") - before


def _in_new_process(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.footprint", json.dumps(arguments)]
    # Freed memory goes back to the system, as it does by default.
    environment |= {key: value for key, value in os.environ.items() if key not in KEEP_MEMORY}
    start = time.time()
    return json.loads(subprocess.check_output(command, env=environment)), start


def startup(threads):
    with tempfile.TemporaryDirectory() as cache:
        arguments = "ours", "default", threads, "ResNet-20", 0
        runs = [_in_new_process(*arguments, NUMBA_CACHE_DIR=cache) for _ in range(4)]
    cold, *warm = (end - start for end, start in runs)
    return [
        f"First ResNet-20 step: {cold:.1f} s cold, {sorted(warm)[1]:.1f} s with kernels cached."
    ]


def memory(threads, own=("ours", "default")):
    lines = ["| Work | hetu_bn | PyTorch | PyTorch last | Ratio |", "|---" * 5 + "|"]
    ratios = []
    for name, work in WORKS.items():
        contestants = [own, ("pytorch", "eager"), ("pytorch", "last")]
        ours, *theirs = (
            _in_new_process(*each, threads, name, 3)[0]
            for each in contestants[: len(work.shape) - 1]
        )
        ratios.append(ours / min(theirs))
        cells = [f"{size:.0f}" for size in (ours, *theirs)] + [""] * (2 - len(theirs))
        lines.append(f"| {work} | {' | '.join(cells)} | {ratios[-1]:.2f} |")
    return lines + report.summary(ratios, max)


if __name__ == "__main__":
    print(json.dumps(_child(*json.loads(sys.argv[1]))))
