"""What a training step costs under `autocast`, and when the sequence length keeps changing."""

import argparse
import time
from statistics import median

import numpy as np

import hetu_bn as ht
from benchmarks import networks
from benchmarks.works import MOMENTUM, RATE, Work


def trainer(work, threads, dtype="float32"):
    """A function that makes one training step, on a batch of any size."""
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    with ht.autocast(dtype):
        loss = networks.loss(work.logits(x), labels, work.network.per_pixel)
    update = ht.optim.MomentumOptimizer(RATE, MOMENTUM).minimize(loss)
    executor, classes = ht.Executor([loss, update], seed=0, num_threads=threads), work.labels()
    return lambda batch: executor.run(feed_dict={x: batch, labels: classes})


def milliseconds(contestants, rounds):
    """Each is a step and its batches. They take turns, and the first round only warms them up."""
    times = [[] for _ in contestants]
    for _ in range(1 + rounds):
        for (step, batches), taken in zip(contestants, times, strict=True):
            start = time.perf_counter()
            for batch in batches:
                step(batch)
            taken.append((time.perf_counter() - start) / len(batches) * 1e3)
    return [median(taken[1:]) for taken in times]


def under_autocast(name, threads, rounds):
    work = Work("training", networks.NETWORKS[name].shape, name=name)
    steps = [trainer(work, threads, dtype) for dtype in ("float32", "bfloat16")]
    return work, milliseconds([(step, work.inputs(1)) for step in steps], rounds)


def over_lengths(threads, rounds):
    work, rng = Work("training", (8, 12, 200), name="1-D ConvNet"), np.random.default_rng(0)
    step = trainer(work, threads)
    contestants = [
        (step, [rng.standard_normal((8, 12, length), np.float32) for length in lengths])
        for lengths in ([200] * 200, range(100, 300))
    ]
    return work, milliseconds(contestants, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*networks.NETWORKS, "lengths"]
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.only:
        if name == "lengths":
            work, (usual, other) = over_lengths(args.threads, args.rounds)
        else:
            work, (usual, other) = under_autocast(name, args.threads, args.rounds)
        change = "over lengths 100 to 299" if name == "lengths" else "under autocast"
        print(f"{work}: {usual:.1f} ms, and {other:.1f} ms {change}: {other / usual:.2f}x")


if __name__ == "__main__":
    main()
