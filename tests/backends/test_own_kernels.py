"""Our products, pooling, grouped convolution, transposes and argmax, over seeded random cases."""

import math

import numpy as np
import pytest
from convolution_checks import assert_within_windows, three_passes
from support import error, quick_first, run, slots

import hetu_bn as ht

SPECIAL = [np.nan, np.inf, -np.inf]


def scrambled(node, order):
    """A view, in the right order, of a node that was fed in this one."""
    return ht.transpose_op(node, np.argsort(order).tolist())


def implementations(executor, op_type):
    return {(s.backend, s.implementation) for s in executor.plan().steps if op_type in s.op_type}


@pytest.mark.parametrize("seed", quick_first(range(60), 12))
def test_a_product_in_any_layout_with_a_bias_and_special_values(seed):
    rng = np.random.default_rng(seed)
    rows, depth = rng.choice([1, 2, 7, 13, 40, 301], 2).tolist()
    columns, batch = int(rng.choice([1, 3, 16, 64, 75])), rng.choice([1, 2, 3], seed % 3).tolist()
    flips = rng.random(2) < 0.5
    arrays, orders = [], []
    for sides, flip in zip([(rows, depth), (depth, columns)], flips, strict=True):
        own = [size if rng.random() < 0.7 else 1 for size in batch][rng.integers(2) :]
        arrays.append(rng.standard_normal((*own, *sides[:: -1 if flip else 1]), np.float32))
        orders.append(rng.permutation(arrays[-1].ndim))
        arrays[-1].flat[rng.integers(arrays[-1].size, size=seed % 2)] = rng.choice(SPECIAL)
    bias = rng.standard_normal([(columns,), (rows, 1), (rows, columns)][seed // 3 % 3], np.float32)
    (a, b, c), feeds = slots(*map(np.transpose, arrays, orders), bias)
    is_weight = seed % 4 < 2
    if is_weight:
        b = ht.Variable("b", feeds.pop(b))
    y = ht.batch_matmul_op(*map(scrambled, (a, b), orders), *flips) + c
    (got,), executor = run([y], feeds, num_threads=1 + seed % 5)
    name = "packed" if is_weight and arrays[1].ndim == 2 else "blocked"
    assert implementations(executor, "MatMul") == {("numba", name)}
    left, right = (np.float64(x.mT if flip else x) for x, flip in zip(arrays, flips, strict=True))
    with np.errstate(invalid="ignore"):
        want = (left[..., None] * right[..., None, :, :]).sum(-2) + bias
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert error(got[finite], want[finite]) < 2e-6


def test_a_product_whose_epilogue_reads_its_own_factors():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((48, 48), np.float32) for _ in range(2)]
    (x,), feeds = slots(arrays[0])
    w, (a, b) = ht.Variable("w", arrays[1]), map(np.float64, arrays)
    h = ht.transpose_op(x * 2)
    cases = [(ht.linear_op(x, w, w), a @ b + b), (ht.linear_op(h, w, h), 2 * a.T @ b + 2 * a.T)]
    cases += [(x @ w * w, a @ b * b), (h @ w + h, 2 * a.T @ b + 2 * a.T), (w @ w + x, b @ b + a)]
    cases += [(ht.linear_op(x, ht.transpose_op(w), ht.transpose_op(w)), a @ b.T + b.T)]
    for node, want in cases:
        (got,), executor = run([node], feeds)
        assert {step.backend for step in executor.plan().steps} == {"numba"}
        assert error(got, want) < 2e-6


@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_weight_with_batch_norm_folded_in_follows_the_variables(transposed):
    rng = np.random.default_rng(0)
    (x,), feeds = slots(rng.standard_normal((9, 40), np.float32))
    w = ht.init.he_normal((24, 40) if transposed else (40, 24), "w")
    h = ht.linear_op(x, w, ht.init.ones((24,)), trans_B=transposed)
    y = ht.relu_op(ht.batch_normalization_op(h, ht.init.ones((24,)), ht.init.zeros((24,))))
    fast, slow = ht.Executor([y]), ht.Executor([y], backends=["numpy"], optimize=False)
    for _ in range(2):
        state = {name: rng.uniform(0.5, 1, a.shape) for name, a in fast.state_dict().items()}
        fast.load_dict(state := {name: v for name, v in state.items() if v.size > 1}, strict=False)
        slow.load_dict(state, strict=False)
        assert error(fast.run(feed_dict=feeds)[0], slow.run(feed_dict=feeds)[0]) < 2e-6
    assert [step.implementation for step in fast.plan().steps] == ["packed"]


@pytest.mark.parametrize("seed", quick_first(range(45), 6))
def test_pooling_and_its_gradient_with_ties_and_special_values(seed):
    rng, rank = np.random.default_rng(seed), seed // 3 % 3 + 1
    kernel, stride, dilation = (rng.integers(1, top, rank) for top in (5, 4, 3))
    padding = [rng.integers(size, size=2).tolist() for size in kernel]
    settings = {"stride": stride.tolist(), "padding": padding, "ceil_mode": bool(rng.integers(2))}
    sizes = (kernel - 1) * dilation + 1 + rng.integers(0, 7, rank)
    shape = int(rng.choice([1, 2, 5])), int(rng.choice([1, 3, 16, 20, 70])), *sizes
    array = rng.integers(-3, 3, shape).astype(np.float32)
    array.flat[rng.integers(array.size, size=4)] = rng.choice(SPECIAL, 4)
    array[0, 0] = -np.inf if seed % 2 else array[0, 0]
    (x,), feeds = slots(array)
    if seed % 3 == 0:
        y = ht.max_pool_op(x, kernel.tolist(), dilation=dilation.tolist(), **settings)
    elif seed % 3 == 1:
        y = ht.avg_pool_op(x, kernel.tolist(), count_include_pad=bool(seed & 2), **settings)
    else:
        y = ht.adaptive_avg_pool_op(x, rng.integers(2, 9, rank).tolist())
    upstream = rng.standard_normal(run([y], feeds, backends=["numpy"])[0][0].shape, np.float32)
    upstream.flat[rng.integers(upstream.size)] = np.inf
    feeds[dy := ht.placeholder_op("dy")] = upstream
    nodes = [y, *ht.gradients(y, [x], dy)]
    values, executor = run(nodes, feeds, num_threads=1 + seed % 4)
    assert implementations(executor, "Pool") == {("numba", "windows")}
    for got, want in zip(values, run(nodes, feeds, backends=["numpy"])[0], strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)


GROUPS = [
    (4, 4, 8),
    (8, 8, 3),
    (2, 2, 16),
    (1, 2, 9),
    (3, 5, 2),
    (24, 24, 2),
    (16, 70, 2),
    (2, 1, 5),
]


@pytest.mark.parametrize("sizes", quick_first(GROUPS, 2), ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_special_values_stay_within_their_group(sizes, stride):
    (channels, filters, groups), rng = sizes, np.random.default_rng(0)
    shapes = (3, groups * channels, 9, 11), (groups * filters, channels, 3, 3)
    shapes += ((3, groups * filters, math.ceil(9 / stride), math.ceil(11 / stride)),)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    settings = {"groups": groups, "padding": 1, "stride": stride}
    for threads in (1, 3):
        values, steps = three_passes(arrays, settings, num_threads=threads)
        assert [step.backend for step in steps] == ["numba"] * 3
        assert_within_windows(values, arrays, settings, 2e-6)
        for array in arrays:
            array.flat[rng.integers(array.size)] = rng.choice(SPECIAL)


@pytest.mark.parametrize("shape", [(2, 3, 50), (1, 77, 5), (3, 16, 16), (2, 131, 70), (1, 2, 5000)])
def test_a_transposing_copy_keeps_every_bit(shape):
    bits = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)
    (x,), feeds = slots(bits.view(np.float32))
    (got,), executor = run([ht.transpose_op(x, (0, 2, 1))], feeds, num_threads=3)
    assert implementations(executor, "Reorder") == {("numba", "transpose")}
    np.testing.assert_array_equal(got.view(np.uint32), bits.mT)


@pytest.mark.parametrize("dtype", quick_first(["float32", "int64", "float16", "uint8", "bool"], 2))
@pytest.mark.parametrize("size", [1, 10, 100, 777])
def test_argmax_finds_the_first_largest_value_or_nan(size, dtype):
    rng = np.random.default_rng(size)
    array = rng.integers(0, 1 + size // 3, (5, 6, size)).astype(dtype)
    if "float" in dtype:
        array[0] = rng.choice([-0.0, 0.0, -np.inf], array[0].shape)
        array[1] = np.where(rng.random(array[1].shape) < 2 / size, np.nan, array[1])
        array[2, 0] = -np.inf
    (x,), feeds = slots(array)
    (got,), executor = run([ht.transpose_op(x, (1, 2, 0)).argmax(1)], feeds)
    assert implementations(executor, "Argmax") == {("numba", "rows")}
    np.testing.assert_array_equal(got, array.argmax(2).T)


def test_dropout_fuses_and_draws_the_same_mask_on_each_back_end_and_team():
    (x,), feeds = slots(np.random.default_rng(0).uniform(1, 2, (6, 24, 17, 19)).astype("f"))
    y = ht.dropout_op(ht.tanh_op(x), 0.7)
    nodes = [y, *ht.gradients(y, [x])]
    (want, _), _ = run(nodes, feeds, seed=3, backends=["numpy"])
    assert abs((want != 0).mean() - 0.7) < 0.01
    for threads in (1, 3):
        (got, slope), executor = run(nodes, feeds, seed=3, num_threads=threads)
        assert ((got != 0) == (want != 0)).all() and ((slope != 0) == (want != 0)).all()
        assert {step.backend for step in executor.plan().steps} == {"numba"}
        assert "DropoutMaskOp" not in {step.op_type for step in executor.plan().steps}
