"""Batch norm's derivatives of order 1 to 3, and its fused kernels."""

import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import normal, rounding
from batch_norm_problems import problem, subsets
from support import backends_of, error, run, slots

import hetu_bn as ht
from hetu_bn.graph.traversal import topo_sort

SHAPES = [(7, 3), (4, 3, 5), (3, 2, 4, 3), (2, 3, 2, 2, 3)]
MODES = {
    "training": ({}, False),
    "inference": ({}, True),
    "frozen": ({"training": False}, False),
    "always_training": ({"training": True}, True),
    "masked": ({}, False),
    "inplace": ({"inplace": True}, False),
}


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", SHAPES, ids=len)
@pytest.mark.slow
def test_three_orders_match_finite_differences(shape, data_format, mode, backend):
    keywords, inference = MODES[mode]
    y, inputs, feeds = problem(shape, data_format, masked=mode == "masked", **keywords)
    ht.testing.check_gradients(y**3, feeds, inputs, 3, inference=inference, backends=[backend])
    second = ht.gradients(ht.gradients(y**3, inputs)[0] ** 2, inputs)
    _, executor = run(second, feeds, inference, backends=[backend])
    assert backends_of(executor, "BatchNormDoubleGradientOp") == {backend}


@pytest.mark.slow
def test_saved_statistics_are_differentiable():
    y, inputs, feeds = problem((4, 3, 5))
    mixed = ht.reduce_sum_op(y**3, [0, 2]) * y.save_mean + y.save_var**2
    ht.testing.check_gradients(mixed, feeds, inputs, order=3)


def test_frozen_statistics_have_gradients_of_their_own():
    y, (x, scale, _), feeds = problem((7, 3), training=False)
    (dx,) = ht.gradients(y, [x])
    nodes = [*ht.gradients(y, [y.running_mean]), *ht.gradients(dx, [y.running_var]), y.running_var]
    (dmean, dvar, var), _ = run(nodes, feeds)
    assert error(dmean, -7 * feeds[scale] / np.sqrt(var + 1e-5)) < 1e-12
    assert error(dvar, -7 * feeds[scale] * (var + 1e-5) ** -1.5) < 1e-12


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("incoming", subsets(3), ids=str)
@pytest.mark.slow
def test_second_order_kernel_takes_and_gives_any_subset(incoming, training):
    y, (x, scale, bias), feeds = problem((5, 3, 40), training=training)
    dy = ht.placeholder_op("dy", dtype=np.float64)
    feeds[dy] = normal(5, 3, 40)
    first = ht.gradients(y, [x, scale, bias], dy)
    loss = [first[index] ** 2 for index in incoming]
    ht.testing.check_gradients(ht.sum_op([ht.reduce_sum_op(n, None) for n in loss]), feeds, [x, dy])
    second = ht.gradients(loss, [x, scale, dy])
    want, _ = run(second, feeds, backends=["numpy"])
    for wanted in subsets(3):
        got, executor = run([second[index] for index in wanted], feeds)
        assert backends_of(executor, "BatchNormDoubleGradientOp") == {"numba"}
        for value, index in zip(got, wanted, strict=True):
            np.testing.assert_allclose(value, want[index], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_second_order_accuracy_under_a_large_mean(dtype, data_format):
    shape, offset = (16, 19, 21, 19), 1e4 if dtype == np.float32 else 10
    arrays = [(normal(*shape, seed=i) + (i == 0) * offset).astype(dtype) for i in range(3)]
    results = []
    for element, backend in [(dtype, "numba"), (np.float64, "numpy")]:
        (x, dy, u), feeds = slots(*(array.astype(element) for array in arrays))
        y = ht.batch_normalization_op(x, None, None, data_format=data_format)
        second = ht.gradients(ht.gradients(y, [x], dy)[0], [x, dy], u)
        values, executor = run(second, feeds, backends=[backend])
        assert backends_of(executor, "BatchNormDoubleGradientOp") == {backend}
        results.append(values)
    for got, want in zip(*results, strict=True):
        assert got.dtype == dtype
        assert error(got, want) < max(1e-6, 2 * rounding(dtype))


def test_gradients_builds_the_named_nodes():
    y, inputs, _ = problem((7, 3))
    dx, dscale, dbias = ht.gradients(y, [y.inputs[0], *inputs[1:]])
    assert type(dx) is ht.BatchNormGradientOfDataOp is ht.Batch_Normalization_Gradient_of_DataOp
    assert type(dscale) is ht.BatchNormGradientOfScaleOp
    assert type(dbias) is ht.BatchNormGradientOfBiasOp
    assert dx.inputs[0] is dscale.inputs[0] is dbias.inputs[0]
    assert type(dx.inputs[0]) is ht.BatchNormGradientOp
    second = topo_sort(ht.gradients(dx * dx, inputs))
    assert any(type(node) is ht.BatchNormDoubleGradientOp for node in second)


def test_gradient_nodes_built_by_hand():
    y, (_, scale, bias), feeds = problem((4, 3, 5))
    x, dy = y.inputs[0], y * y
    fused = ht.batch_normalization_gradient_op(dy, x, scale, y, 1e-5)
    by_hand = [
        ht.batch_normalization_gradient_of_data_op(fused, x),
        ht.batch_normalization_gradient_of_scale_op(fused, scale),
        ht.batch_normalization_gradient_of_bias_op(fused, bias),
    ]
    got, executor = run(by_hand, feeds)
    want, _ = run(ht.gradients(y, [x, scale, bias], dy), feeds)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b)
    assert [step.op_type for step in executor.plan().steps].count("BatchNormGradientOp") == 1


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("slope", [0, 0.2])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_add_and_relu_fuse_both_ways(backend, slope, data_format):
    (x, dy), feeds = slots(normal(9, 19, 11, 19), normal(9, 19, 11, 19, seed=1))
    weights = [ht.init.random_normal((19,)) for _ in range(6)]

    def layer(node, index):
        scale, bias = weights[2 * index : 2 * index + 2]
        return ht.batch_normalization_op(node, scale, bias, data_format=data_format)

    first = ht.leaky_relu_op(layer(x, 0), slope)
    out = ht.leaky_relu_op(layer(ht.leaky_relu_op(layer(first, 1), slope), 2) + first, slope)
    nodes = [out, *ht.gradients(out, [x, *weights], dy)]
    got, executor = run(nodes, feeds, backends=[backend], seed=0)
    want, _ = run(nodes, feeds, backends=["numpy"], seed=0, optimize=False)
    kinds = {"BatchNormOp", "BatchNormGradientOp", "RunningStatisticsOp"}
    assert {(s.op_type, s.backend) for s in executor.plan().steps} == {(k, backend) for k in kinds}
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < 1e-5


def test_in_place_saves_memory_where_the_outputs_stay_anyway():
    peaks, grads = [], []
    for inplace in (False, True):
        (x,), feeds = slots(normal(8, 8, 16, 16))
        node, weights, outputs = x, [], []
        for _ in range(16):
            weights += [ht.init.he_normal((8, 8, 3, 3)), ht.init.ones((8,)), ht.init.zeros((8,))]
            conv = ht.conv2d_op(node, weights[-3], padding=1)
            y = ht.batch_normalization_op(conv, *weights[-2:], inplace=inplace)
            node = ht.leaky_relu_op(y, 0.01)
            outputs.append(node)
        values, executor = run([*ht.gradients(node * node, weights), *outputs], feeds, seed=0)
        assert backends_of(executor, "BatchNormGradientOp") == {"numba"}
        peaks.append(executor.plan().peak_bytes)
        grads.append(values)
    assert peaks[1] < 0.75 * peaks[0]
    for a, b in zip(*grads, strict=True):
        assert error(a, b) < 1e-4
