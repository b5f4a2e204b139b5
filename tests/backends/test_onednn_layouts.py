"""Every oneDNN primitive on permuted layouts with axes of size 1, against NumPy.

The cases share one process on purpose: oneDNN's cache can pass a wrong kernel from one to the next.
"""

import itertools
import operator

import numpy as np
import pytest
from support import backends_of, error, run, slots

import hetu_bn as ht


def scrambled(rng, *shapes):
    """Nodes of these shapes whose axes lie in memory in a random order, and their feeds."""
    orders = [rng.permutation(len(shape)) for shape in shapes]
    pairs = zip(shapes, orders, strict=True)
    fed, feeds = slots(*(rng.standard_normal(np.take(s, o), np.float32) for s, o in pairs))
    return [ht.transpose_op(x, np.argsort(o)) for x, o in zip(fed, orders, strict=True)], feeds


def sizes(rng, count):
    return [int(size) for size in rng.choice([1, 1, 3, 10, 16], count)]


def arithmetic(rng):
    shape = sizes(rng, rng.integers(1, 6))
    other = [size if rng.random() < 0.5 else 1 for size in shape][rng.integers(len(shape)) :]
    (a, b), feeds = scrambled(rng, shape, other)
    function = rng.choice([operator.add, operator.sub, operator.mul, operator.truediv])
    return function(a, b), [], feeds


def activation(rng):
    (x,), feeds = scrambled(rng, sizes(rng, 4))
    return ht.relu_op(ht.tanh_op(x * 2)), [x], feeds


def product(rng):
    *batch, m, k, n = sizes(rng, rng.integers(3, 6))
    flip_a, flip_b = (bool(flip) for flip in rng.integers(2, size=2))
    left, right = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)
    other = [size if rng.random() < 0.7 else 1 for size in batch]
    (a, b), feeds = scrambled(rng, [*batch, *left], [*other, *right])
    return ht.batch_matmul_op(a, b, flip_a, flip_b), [a, b], feeds


def linear(rng):
    m, k, n = sizes(rng, 3)
    inputs, feeds = scrambled(rng, (m, k), (k, n), (n,))
    return ht.linear_op(*inputs), inputs, feeds


def convolution(rng):
    n, c, k, h, w = sizes(rng, 5)
    groups, stride, *window = (int(rng.choice(pair)) for pair in [(1, 2), (1, 2), (1, 3), (1, 3)])
    (x, f), feeds = scrambled(rng, (n, c * groups, h, w), (k * groups, c, *window))
    padding = [size // 2 for size in window]
    return ht.conv2d_op(x, f, padding, stride, groups=groups), [x, f], feeds


def pooling(rng):
    (x,), feeds = scrambled(rng, sizes(rng, 4))
    return ht.avg_pool2d_op(x, 3, 3, 1, 2), [x], feeds


def batch_norm(rng):
    shape = sizes(rng, 4)
    shape[rng.choice([0, 2, 3])] = 12
    (x, scale), feeds = scrambled(rng, shape, shape[1:2])
    return ht.batch_normalization_op(x, scale, None, training=True), [x, scale], feeds


@pytest.mark.parametrize(
    "case", [arithmetic, activation, product, linear, convolution, pooling, batch_norm]
)
def test_permuted_layouts_with_axes_of_one(case):
    count, on_onednn = 300 if case is arithmetic else 60, 0
    for seed in range(count):
        rng = np.random.default_rng(seed)
        y, inputs, feeds = case(rng)
        ((value,), _), nodes = run([y], feeds, backends=["numpy"]), [y]
        if inputs:
            (dy,), more = scrambled(rng, value.shape)
            nodes, feeds = [y, *ht.gradients(y, inputs, dy)], feeds | more
        results, executor = run(nodes, feeds, backends=["onednn"], num_threads=1 + seed % 3)
        for got, exact in zip(results, run(nodes, feeds, backends=["numpy"])[0], strict=True):
            assert error(got, exact) < 1e-4, f"seed {seed}"
        on_onednn += "onednn" in backends_of(executor, y.op_type)
    assert on_onednn > 0.7 * count


def test_a_channel_scale_after_every_transpose():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in [(4, 16, 1, 10), (1, 16, 1, 1)])
    for order in itertools.permutations(range(4)):
        (x, scale), feeds = slots(a.transpose(order).copy(), b)
        y = ht.transpose_op(x, np.argsort(order)) * scale
        (got,), executor = run([y], feeds, backends=["onednn"])
        np.testing.assert_array_equal(got, a * b)
        assert backends_of(executor, "MulOp") == {"onednn"}


@pytest.mark.parametrize("threads", [2, 3, 4, 8])
@pytest.mark.parametrize("flag", [False, True], ids=["view", "trans_A"])
def test_a_batch_of_long_sums_with_a_transposed_left_factor(flag, threads):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 2100, size), np.float32) for size in (5, 17))
    (x, y), feeds = slots(a, b)
    node = ht.batch_matmul_op(x, y, True) if flag else x.transpose(0, 2, 1) @ y
    (got,), executor = run([node], feeds, backends=["onednn"], num_threads=threads)
    assert backends_of(executor, "BatchMatMulOp") == {"onednn"}
    assert error(got, a.mT @ b) < 1e-5


@pytest.mark.parametrize("activation", [ht.relu_op, ht.gelu_op])
def test_the_gradient_of_an_activation_from_one_that_broadcasts(activation):
    rng = np.random.default_rng(0)
    (x, row), feeds = slots(*(rng.standard_normal(s, np.float32) for s in [(64, 8), (1, 8)]))
    grads = ht.gradients(activation(x), [x], ht.broadcastto_op(row, x))
    (want,), _ = run(grads, feeds, backends=["numpy"])
    (got,), executor = run(grads, feeds, backends=["onednn"])
    assert executor.plan().steps[-1].fallback_reason == "onednn: its operands broadcast"
    np.testing.assert_array_equal(got, want)
