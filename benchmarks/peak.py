"""The machine's peak: multiply-adds in registers, on all threads."""

import functools
import timeit

import numpy as np

import hetu_bn as ht
from benchmarks.contestants.ours import graph
from cpu_links.calls import address
from cpu_links.jit import records, target
from cpu_links.jit.sharing import Split
from hetu_bn.kernels.ir import fma
from hetu_bn.planner.fallbacks import flops

SUMS, ROUNDS = 12, 10**6  # enough sums that none waits for its last multiply-add


def _multiply(code, job, sums):
    lanes = target.current.lanes
    factor, *starts = (code.load(job.data + 64 * i, "float32", lanes) for i in range(sums + 1))
    with code.loop(0, job.rounds, 1, starts) as loop:
        loop.carried = [fma(factor, factor, total) for total in loop.carried]
    code.store(job.data, sum(loop.carried[1:], loop.carried[0]))


@functools.cache
def per_second(threads):
    data = np.zeros(16 * (SUMS + 1), np.float32)
    fields = {"data": address(data), "rounds": ROUNDS}
    call = records.bind(_multiply, SUMS, fields, [Split(threads, threads)])
    return (
        2
        * SUMS
        * ROUNDS
        * target.current.lanes
        * threads
        / min(timeit.repeat(call, number=1, repeat=50))
    )


def share(work, seconds, threads):
    """Counts the operations of plain convolutions and products, so Winograd can exceed 1."""
    nodes, feeds = graph(work)
    plan = ht.Executor(nodes).plan(feed_shapes={node: x.shape for node, x in feeds.items()})
    return sum(map(flops, plan.steps)) / seconds / per_second(threads)
