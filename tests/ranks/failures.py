"""Runs on every rank: `failures.py HOW`. Rank 1 fails in that way while the others train on."""

import os
import signal
import sys

import numpy as np

import hetu_bn as ht

how = sys.argv[1]
odd_one = (os.getenv("PMI_RANK") or os.getenv("OMPI_COMM_WORLD_RANK")) == "1"
if odd_one and how == "raises_before_joining":
    raise FileNotFoundError("no data on this host")

x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
scale = ht.init.ones((3 if odd_one and how == "builds_another_graph" else 2,), name="scale")
logits = ht.batch_normalization_op(x, scale, None, sync=True)
train = ht.optim.SGDOptimizer().minimize(ht.softmaxcrossentropy_sparse_op(logits, labels))
executor = ht.Executor([train], comm_mode="AllReduce", backends=["numpy"])

for step in range(10**9):
    classes = [0, 1]
    if odd_one and step == 3:
        if how == "is_killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "raises":
            raise ValueError("a bad sample")
        elif how == "exits":
            sys.exit("out of disk")
        elif how == "finishes_early":
            break
        elif how == "swallows_an_error_between_collectives":
            classes = [0, 7]
    try:
        executor.run(feed_dict={x: np.eye(2), labels: classes})
    except ht.LabelError:
        continue
