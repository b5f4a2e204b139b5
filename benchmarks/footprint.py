"""Start-up time and memory of a training step, each in a new process. Memory needs Linux."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hetu_bn as ht
from benchmarks import report
from benchmarks.more_networks import resnet18
from benchmarks.networks import HetuLayers
from benchmarks.turns import KEEP_MEMORY
from benchmarks.works import SEVEN

WORKS = {work.name: work for work in SEVEN}
_PRELUDE = "import sys, time, numpy; x = numpy.ones((1, 3, 224, 224), 'f')"
SERVERS = [
    "import hetu_bn as ht; model = ht.onnx.load(sys.argv[1]); "
    "ht.Executor(model.outputs).run(feed_dict={model.inputs[0]: x})",
    "import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, {'x': x})",
]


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
    ours, theirs = _first_answers()
    return [
        f"First ResNet-20 step: {cold:.1f} s cold, {sorted(warm)[1]:.1f} s with kernels cached.",
        f"First answer of ResNet-18 from ONNX: {ours:.2f} s of CPU; ONNX Runtime {theirs:.2f} s.",
    ]


def _first_answers():
    """The median CPU time of each of the SERVERS, with our kernels cached."""
    x = ht.placeholder_op("x", shape=(1, 3, 224, 224))
    logits = resnet18(HetuLayers(), x)
    with tempfile.TemporaryDirectory() as folder:
        ht.onnx.export(ht.Executor([logits]), [x], [logits], path := f"{folder}/model.onnx")
        # An installed package has its bytecode.
        changes = {
            "PYTHONPYCACHEPREFIX": folder,
            "PYTHONDONTWRITEBYTECODE": "",
            "ORT_DISABLE_TELEMETRY": "1",
        }

        def seconds(server):
            code = f"{_PRELUDE}; {server}; print(time.process_time())"
            return float(
                subprocess.check_output(
                    [sys.executable, "-c", code, path], env=os.environ | changes
                )
            )

        return np.median([list(map(seconds, SERVERS)) for _ in range(6)][1:], 0)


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
