"""Matrix products on cuBLAS, and operands of mixed types there and on cuDNN."""

import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import F32, normal, rounding
from support import error, run, slots

import hetu_bn as ht

GPU = ht.gpu(0)
BF16 = ml_dtypes.bfloat16


def implementations(executor, *op_types):
    steps = [step for step in executor.plan().steps if step.op_type in op_types]
    return {step.implementation.split()[0] for step in steps}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 60))]
)
def test_any_layout_and_broadcast(gpu, seed):
    rng = np.random.default_rng(seed)
    rows, inner, columns, *batch = rng.choice([1, 2, 3, 5], rng.integers(3, 7))
    flags = [bool(flag) for flag in rng.integers(2, size=2)]
    operands, matrices, feeds = [], [], {}
    for own, transposed in zip([(rows, inner), (inner, columns)], flags, strict=True):
        stack = [rng.choice([1, size, size]) for size in batch[rng.integers(2) :]]
        array = rng.standard_normal((*stack, *own))
        matrices.append(array)
        array = array.swapaxes(-1, -2) if transposed else array
        order = rng.permutation(array.ndim)
        (slot,), feed = slots(array.transpose(order).copy())
        operands.append(ht.transpose_op(slot, np.argsort(order)))
        feeds |= feed
    (got,), executor = run([ht.batch_matmul_op(*operands, *flags)], feeds, ctx=GPU)
    assert implementations(executor, "BatchMatMulOp") == {"cuBLAS"}
    assert error(got, np.matmul(*matrices)) < 1e-14


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("bias_shape", [(7,), (5, 1), (5, 7)], ids=str)
def test_half_precision_is_multiplied_as_it_is(gpu, dtype, bias_shape):
    arrays = [normal(*shape, seed=3).astype(dtype) for shape in [(5, 33), (33, 7), bias_shape]]
    nodes, feeds = slots(*arrays)
    (got,), executor = run([ht.linear_op(*nodes)], feeds, ctx=GPU)
    a, b, bias = (array.astype(np.float64) for array in arrays)
    assert got.dtype == dtype and error(got, a @ b + bias) < 2 * rounding(dtype)
    assert implementations(executor, "MatMulOp") == {"cuBLAS"}
    if not gpu.real:
        assert [element for element, _ in gpu.state.cublas.products] == [got.dtype.name]


def test_tf32_reaches_a_batch_of_products(gpu):
    nodes, feeds = slots(normal(3, 256, 256), normal(3, 256, 256, seed=1))
    want = np.matmul(*(array.astype(np.float64) for array in feeds.values()))
    exact, rounded = (
        error(run([ht.batch_matmul_op(*nodes)], feeds, ctx=GPU, allow_tf32=flag)[0][0], want)
        for flag in (False, True)
    )
    assert exact < 2**-18 < rounded < 2**-10


def test_bfloat16_images_with_float32_weights(gpu):
    (x, w, head), feeds = slots(
        normal(2, 3, 8, 8).astype(BF16), normal(4, 3, 3, 3, seed=1), normal(8, 5, seed=2)
    )
    nodes = [ht.conv2d_op(x, w, 1), ht.batch_matmul_op(x, head)]
    nodes += ht.gradients(nodes, [w, head])
    values, executor = run(nodes, feeds, ctx=GPU)
    assert "reference" not in {step.implementation for step in executor.plan().steps}
    for got, want in zip(values, run(nodes, feeds, backends=["numpy"])[0], strict=True):
        assert got.dtype == F32 and error(got, want) < 1e-5


def test_a_gpu_from_before_ampere_still_takes_bfloat16(simulated):
    simulated.state.compute_capability = "75"
    (x, w), feeds = slots(normal(2, 3, 6, 6).astype(BF16), normal(4, 3, 3, 3).astype(BF16))
    y = ht.max_pool_op(ht.conv2d_op(x, w), 2)
    (got,), executor = run([y @ y], feeds, ctx=GPU)
    assert {step.implementation for step in executor.plan().steps} == {"reference", "taps"}
    assert all("too old for bfloat16" in step.fallback_reason for step in executor.plan().steps)
    assert error(got, run([y @ y], feeds, backends=["numpy"])[0][0]) < 2 * rounding(BF16)


@pytest.mark.parametrize(("a", "b"), [((4, 0), (0, 3)), ((0, 4), (4, 3))])
def test_empty_operands(gpu, a, b):
    nodes, feeds = slots(np.ones(a, F32), np.ones(b, F32))
    (got,), _ = run([ht.matmul_op(*nodes)], feeds, ctx=GPU)
    assert got.shape == (a[0], b[1]) and not got.any()


@pytest.mark.parametrize("halves", [(1, -1), (1, 1)])
def test_the_parts_of_a_long_half_precision_sum_stay_in_float32(gpu, halves):
    """Each half is far beyond float16, whether cuBLAS splits the sum by stretches or by turns."""
    depth = 2**16
    turns, stretches = np.resize([1, -1], depth), np.repeat(halves, depth // 2)
    signs = turns if halves == (1, 1) else stretches
    (a, b), feeds = slots(
        np.full((8, depth), 64, np.float16), np.outer(signs, [64] * 8).astype("e")
    )
    (product,), executor = run([a @ b], feeds, ctx=ht.gpu(0))
    assert [step.implementation for step in executor.plan().steps] == ["cuBLAS"]
    assert not product.any()
