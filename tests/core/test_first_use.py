"""What is made on first use is made once, however many threads ask."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hetu_bn.core.first_use import MadeOnce

FIRST_RUNS = """
import gc, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, hetu_bn as ht

sys.setswitchinterval(1e-5)
cases = [(ht.tanh_op, np.tanh), (ht.exp_op, np.exp), (ht.sqrt_op, np.sqrt), (abs, abs)] * 2
x, data, start = ht.placeholder_op("x"), np.full((4, 4), 0.5, "f"), threading.Barrier(len(cases))

def first_run(case):
    start.wait()
    executor = ht.Executor([case[0](x @ x).mean()], backends=["onednn", "numba"], num_threads=1)
    return executor, float(executor.run(feed_dict={x: data})[0])

with ThreadPoolExecutor(len(cases)) as pool:
    executors, first = zip(*pool.map(first_run, cases))
gc.collect()
for values in first, [float(executor.run(feed_dict={x: data})[0]) for executor in executors]:
    assert np.allclose(values, [exact(1.0) for _, exact in cases]), values
assert {step.backend for step in executors[0].plan().steps} == {"numba", "onednn"}
"""


def test_racing_threads_share_one_result():
    start = threading.Barrier(8)
    make = MadeOnce(lambda key: time.sleep(0.02) or object())

    def ask(index):
        start.wait()
        return make(index % 2)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(8)))) == 2


@pytest.mark.slow
def test_first_runs_in_several_threads(tmp_path):
    for _ in range(8):  # the first compiles, and the others load from the cache
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", FIRST_RUNS]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
