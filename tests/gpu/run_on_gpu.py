"""Runs this folder's tests on gpu:0, the most telling first, and stops when the time is up.

Each file has a process of its own, since one bad memory access makes every later CUDA call of a
process fail. Several run at once: most of the time goes on compiling kernels, on the CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FIRST = ["executor", "batch_norm", "ops", "matmul", "windows", "updates"]
PYTEST = [sys.executable, "-m", "pytest", "-v", "--no-header", "--tb=short", "-rfEs"]
GRACE = 15  # seconds for an interrupted pytest to print its failures


def files():
    """Those that have tests for a real GPU, in order."""
    folder = Path(__file__).parent
    first = [folder / f"test_gpu_{name}.py" for name in FIRST]
    return list(dict.fromkeys([*first, *sorted(folder.glob("test_gpu_*.py"))]))


def run(file, end, arguments=("-m", "real_gpu")):
    """Prints each line as it comes, and returns the outcome."""
    seconds = end - time.monotonic()
    if seconds <= 0:
        return "not started"
    environment = {**os.environ, "REQUIRE_GPU": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*PYTEST, *arguments, file], env=environment, **pipes) as process:
        timers = [
            threading.Timer(seconds, process.send_signal, [signal.SIGINT]),
            threading.Timer(seconds + GRACE, process.kill),
        ]
        for timer in timers:
            timer.start()
        for line in process.stdout:
            print(f"{file.stem.removeprefix('test_gpu_')}: {line}", end="", flush=True)
    for timer in timers:
        timer.cancel()
    if process.returncode in (0, 5):  # 5: the file has no test for a real GPU
        return "passed"
    return "FAILED" if time.monotonic() < end else "stopped early; see above for any failures"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--processes", type=int, default=min(6, os.cpu_count()))
    given = parser.parse_args()
    end = time.monotonic() + 60 * given.minutes
    if subprocess.call([sys.executable, "-c", "import hetu_bn as ht; ht.empty((1,), 'gpu:0')"]):
        sys.exit("No test can run without gpu:0.")
    with ThreadPoolExecutor(given.processes) as pool:
        outcomes = list(pool.map(lambda file: run(file, end), files()))
    print(*(f"{f.name}: {outcome}" for f, outcome in zip(files(), outcomes, strict=True)), sep="\n")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
