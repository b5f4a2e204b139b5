"""Ops that compare values: argmax, sorting and max pooling, on our own kernels."""

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from hetu_bn.ops.math.sorting import ArgsortOp


def with_ties(shape, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-20, 20, shape)
    if dtype == np.int64:
        return values + 2**62
    values = values.astype(dtype)
    values.flat[rng.integers(values.size, size=4)] = np.nan, np.nan, np.inf, -np.inf
    return values


def assert_like_numpy(nodes, feeds, backends):
    wanted, _ = run(nodes, feeds, backends=["numpy"])
    values, executor = run(nodes, feeds, ctx=ht.gpu(0))
    steps = executor.plan().steps
    assert {step.backend for step in steps} == backends
    assert "reference" not in {step.implementation for step in steps}
    for got, want in zip(values, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", [np.float16, np.int64])
@pytest.mark.parametrize("shape", [(3, 37, 5), (1, 2, 8), (8209, 1, 1)])
def test_argmax_and_sorting(gpu, shape, dtype):
    (x,), feeds = slots(with_ties(shape, dtype))
    sorts = [
        ArgsortOp(x, axis=axis, descending=down) for axis in (0, 1, -1) for down in (False, True)
    ]
    assert_like_numpy([x.argmax(0), x.argmax(1), x.argmax(), *sorts], feeds, {"cupy"})


def test_dilated_max_pooling_and_its_gradient(gpu):
    (x,), feeds = slots(with_ties((2, 3, 9, 8), np.float32))
    y = ht.max_pool_op(x, (3, 2), stride=(1, 2), padding=1, dilation=2, ceil_mode=True)
    dy = ht.Variable("dy", np.arange(210.0).reshape(2, 3, 7, 5))
    assert_like_numpy([y, *ht.gradients(y, [x], dy)], feeds, {"cupy"})


@pytest.mark.parametrize("pool", [ht.max_pool_op, ht.avg_pool_op])
def test_pooling_more_samples_than_cudnn_takes_at_once(gpu, pool):
    rng = np.random.default_rng(0)
    (x, dy), feeds = slots(*(rng.integers(99, size=(70_001, 1, n)).astype("f") for n in (6, 3)))
    y = pool(x, 2)
    assert_like_numpy([y, *ht.gradients(y, [x], dy)], feeds, {"cudnn"})
