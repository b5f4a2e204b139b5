"""Where the time of batch norm forward + backward goes, beside copies of the same tensors."""

import time
from statistics import median

import numpy as np

import hetu_bn as ht
from benchmarks.contestants.ours import copier, graph
from benchmarks.works import GROUPS


def _seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _row(work, threads):
    nodes, feeds = graph(work)
    executor = ht.Executor(nodes, num_threads=threads)
    x, dy = feeds.values()
    y, dx = np.empty_like(x), np.empty_like(x)
    # Two passes each way move 8 tensors: x, then x to y; x and dy, then both to dx.
    copies = [copier(*pair) for pair in [(x, y), (x, y), (dy, dx), (x, dx)]]
    rounds = []
    for _ in range(9):
        run = median(_seconds(lambda: executor.run(feed_dict=feeds)) for _ in range(9))
        kernels = ht.debug.profile(executor, feed_dict=feeds, runs=9).seconds
        streaming = median(_seconds(lambda: [copy() for copy in copies]) for _ in range(9))
        rounds.append((run, kernels, run - kernels, streaming))
    return " | ".join(f"{median(column) * 1e3:.2f}" for column in zip(*rounds, strict=True))


def table(threads):
    header = ["| Work | run | Kernels | Python | Moving 8 tensors |", "|---" * 5 + "|"]
    return header + [f"| {work} | {_row(work, threads)} |" for work in GROUPS["bn"]]
