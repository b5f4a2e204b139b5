"""Synchronised batch norm of float64 data whose variance overflows, on each rank of a job."""

import numpy as np
from support import error, run, slots

import hetu_bn as ht

rank = ht.Executor([ht.init.ones((1,))], comm_mode="AllReduce").rank
data = np.random.default_rng(rank).standard_normal((3, 4, 3))
data[0, :, 0] = rank  # this channel's variance lies between the ranks
(x, dy, u), feeds = slots(*data)


def derivatives(size, backend):
    scale = ht.init.ones((3,), dtype=np.float64)
    y = ht.batch_normalization_op(x * size, scale, None, sync=True)
    first = ht.gradients(y, [x, scale], dy)
    second = ht.gradients(first, [x, scale, dy], [u, dy[0]])
    return run([y, *first, *second], feeds, backends=[backend], comm_mode="AllReduce")[0]


for backend in "numba", "numpy":
    pairs = zip(derivatives(2.0**520, backend), derivatives(2.0**50, backend), strict=True)
    assert all(error(huge, usual) < 1e-12 for huge, usual in pairs), backend
