"""How long a deep network's training step takes to plan."""

import time
from statistics import median

import hetu_bn as ht
from benchmarks.networks import HetuLayers
from benchmarks.works import MOMENTUM, RATE


def seconds(depth, threads):
    layers, x = HetuLayers(), ht.placeholder_op("x")
    h = x
    for _ in range(depth):
        h = layers.relu(layers.norm(layers.conv(h, 8, 8, 3), 8))
    loss = ht.reduce_mean_op(h, None)
    update = ht.optim.MomentumOptimizer(RATE, MOMENTUM).minimize(loss)
    executor = ht.Executor([loss, update], num_threads=threads)
    start = time.perf_counter()
    executor.plan(feed_shapes={x: (4, 8, 8, 8)})
    return time.perf_counter() - start


def table(threads):
    rounds = [[seconds(depth, threads) for depth in (1000, 10_000)] for _ in range(3)]
    few, many = map(median, zip(*rounds, strict=True))
    return [f"Planning takes {few:.1f} s for 1,000 layers, and {many:.1f} s for 10,000."]
