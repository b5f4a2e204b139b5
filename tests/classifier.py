"""A small network for tests of the executor."""

import numpy as np
from resnet import resnet

import hetu_bn as ht


def classifier(**options):
    x, labels = ht.placeholder_op("images"), ht.placeholder_op("labels")
    logits = resnet(x, blocks=1, widths=(8, 16))
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    train = ht.optim.AdamOptimizer().minimize(loss)
    executor = ht.Executor({"train": [loss, train], "test": [logits]}, seed=0, **options)
    images = np.random.default_rng(0).standard_normal((32, 3, 16, 16), dtype=np.float32)
    return executor, {x: images, labels: np.arange(32) % 10}


def same_state(a, b):
    return a.keys() == b.keys() and all((a[name] == b[name]).all() for name in a)
