"""What fuses, and that fusion changes no result."""

import ml_dtypes
import numpy as np
import pytest
from random_graphs import agrees_with_the_plain_graph
from support import error, quick_first, run, slots

import hetu_bn as ht
from cpu_links.jit import launch


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def steps_of(nodes, feeds, inference=False, **options):
    """The plan's steps, once its results have been held against the plain graph's."""
    got, executor = run(nodes, feeds, inference, seed=0, **options)
    want, _ = run(nodes, feeds, inference, seed=0, backends=["numpy"], optimize=False)
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < max(1e-5, 2 * float(ml_dtypes.finfo(a.dtype).eps))
    return [step for step in executor.plan().steps if step.op_type != "ReorderOp"]


def large(steps, size):
    return [step for step in steps if any(v.size >= size for v in step.inputs + step.results)]


def silu(x):
    return x * ht.sigmoid_op(x)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", quick_first(range(30), 6))
def test_random_graphs_over_all_ops(seed, threads):
    assert "numba" in agrees_with_the_plain_graph(2 * seed + threads // 2, num_threads=threads)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_maps_broadcasts_casts_and_reductions_are_one_kernel(dtype):
    (x, w), feeds = slots(normal(6, 40, 33).astype(dtype), normal(40, 1).astype(dtype))
    h = ht.tanh_op(ht.transpose_op(x, (2, 1, 0)) * w + 1)
    centered = h - ht.reduce_mean_op(h, [1], keepdims=True)
    spread = ht.sqrt_op(ht.reduce_mean_op(centered * centered, [1], keepdims=True) + 0.1)
    (step,) = steps_of([ht.cast_op(ht.cast_op(centered / spread, np.float64), dtype)], feeds)
    assert step.backend == "numba"


def test_a_reduction_that_is_read_along_another_axis_does_not_fuse():
    (x,), feeds = slots(normal(9, 9))
    assert len(steps_of([x + ht.reduce_sum_op(x, [1])], feeds)) == 2
    assert len(steps_of([x + ht.reduce_sum_op(x, [0])], feeds)) == 1


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [silu, ht.gelu_op, lambda x: ht.clamp_op(x, min=0, max=1)])
def test_any_chain_fuses_before_and_after_batch_norm_both_ways(activation, data_format):
    (x, dy, gate), feeds = slots(normal(4, 6, 9, 6), normal(4, 6, 9, 6, seed=1), normal(4, 6, 1, 6))
    weights = [ht.init.random_normal((6,)) for _ in range(2)]
    y = activation(ht.batch_normalization_op(x * gate, *weights, data_format=data_format))
    forward, backward = large(steps_of([y, *ht.gradients(y, [x, *weights], dy)], feeds), 1000)
    assert (forward.op_type, backward.op_type) == ("BatchNormOp", "BatchNormGradientOp")
    assert forward.backend == backward.backend == "numba"
    # The backward kernel recomputes the activation's input: only y and x * gate are stored.
    assert sum(value.size >= 1000 for value in forward.results) <= 2


@pytest.mark.parametrize("size", [4, 24])
@pytest.mark.parametrize("kernel", [1, 3])
def test_any_chain_fuses_after_a_convolution(kernel, size):
    (x, gate), feeds = slots(normal(4, 20, size, size), normal(4, 20, 1, 1))
    conv = ht.conv2d_op(x, ht.init.he_normal((20, 20, kernel, kernel)), kernel // 2)
    for y in (silu(ht.batch_normalization_op(conv, None, None)) + x, ht.relu_op(x - conv) * gate):
        (step,) = steps_of([y], feeds, inference=True)
        assert step.op_type == "Conv2dOp" and step.backend != "numpy" and y in step.nodes


def test_identical_subexpressions_are_computed_once():
    (x,), feeds = slots(normal(8, 8))
    steps = steps_of([ht.exp_op(x * 2) @ x, ht.exp_op(x * 2) @ x, ht.exp_op(x * 3) @ x], feeds)
    assert [step.op_type for step in steps].count("BatchMatMulOp") == 2


def test_equal_results_do_not_share_memory_and_random_nodes_never_merge():
    (x,), feeds = slots(np.ones((100, 100), np.float32))
    nodes = [x + 1, x + 1, ht.dropout_op(x, 0.5), ht.dropout_op(x, 0.5)]
    (first, second, one, other), _ = run(nodes, feeds, inference=False)
    assert not np.shares_memory(first, second)
    assert 0.4 < (one != other).mean() < 0.6


def test_copies_and_fills_leave_numpy():
    (x,), feeds = slots(normal(2, 3, 9, 9))
    padded = ht.pad_op(
        ht.concatenate_op([x, ht.oneslike_op(x)], 1), [(1, 2), (0, 1)], "CONSTANT", 7
    )
    y = ht.softmax_op(ht.slice_op(padded, (1, 1, 0, 2), (1, 4, -1, 8)))
    assert {step.backend for step in steps_of([y, *ht.gradients(y * y, [x])], feeds)} == {"numba"}


def test_a_new_shape_compiles_nothing(monkeypatch):
    x = ht.placeholder_op("x")
    y = silu(ht.batch_normalization_op(x, ht.init.ones((5,)), None))
    loss = ht.reduce_mean_op(ht.softmax_op(y) * y, None)
    executor = ht.Executor(
        [loss, *ht.gradients(loss, [x]), ht.optim.AdamOptimizer().minimize(loss)]
    )
    executor.run(feed_dict={x: normal(4, 5, 40)})
    monkeypatch.setattr(launch, "render", lambda *_: pytest.fail("a kernel was compiled"))
    for batch, length in [*((4, n) for n in range(2, 35)), (3, 1000), (300, 1024)]:
        assert np.isfinite(float(executor.run(feed_dict={x: normal(batch, 5, length)})[0]))


def test_check_numerics_names_a_node_whose_infinity_a_later_one_absorbs():
    x = ht.placeholder_op("x")
    grown = ht.exp_op(x * 2)
    executor = ht.Executor([1 / (1 + grown)], check_numerics=True)
    with pytest.raises(ht.NumericsError, match=f"(?s)^{grown.name}.*one numba kernel computes"):
        executor.run(feed_dict={x: [1, 100]})


@pytest.mark.parametrize("activation", [silu, ht.relu_op])
def test_activations_are_not_kept_for_the_filters_gradients(activation):
    (x,), feeds = slots(normal(8, 16, 12, 12))
    h, weights = x, [ht.init.he_normal((16, 16, 1, 1)) for _ in range(12)]
    for weight in weights:
        h = activation(ht.batch_normalization_op(ht.conv2d_op(h, weight), None, None))
    nodes = ht.gradients(ht.reduce_mean_op(h * x, None), weights)
    steps_of(nodes, feeds)
    _, executor = run(nodes, feeds, inference=False)
    assert executor.plan().peak_bytes < (len(weights) + 6) * feeds[x].nbytes
