"""oneDNN's kernels on NaN, infinities, signed zeros and huge values, against NumPy."""

import operator
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import backends_of, error, run, slots

import hetu_bn as ht
from hetu_bn.ops.math.unary import ReluGradientOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormGradientOp, BatchNormOp

pytestmark = pytest.mark.filterwarnings("ignore::hetu_bn.core.errors.BatchNormWarning")

inf, nan = np.inf, np.nan
SPECIAL = np.float32([nan, inf, -inf, 0, -0.0, 3e38, -3e38, 1e20, -1e20, 200, -200, 1.5, -1.5])
UNARY = {
    "relu": ht.relu_op,
    "leaky_relu": lambda x: ht.leaky_relu_op(x, 0.1),
    "negative_slope": lambda x: ht.leaky_relu_op(x, -2),
    "tanh": ht.tanh_op,
    "sigmoid": ht.sigmoid_op,
    "gelu": ht.gelu_op,
    "sqrt": ht.sqrt_op,
    "abs": ht.abs_op,
    "negate": operator.neg,
    "double": lambda x: x * 2,
    "shift": lambda x: x + 1.5,
    "from_constant": lambda x: 1.5 - x,
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def both(nodes, feeds, op_type):
    """Pairs of oneDNN's result and NumPy's."""
    results, executor = run(nodes, feeds, backends=["onednn"])
    assert backends_of(executor, op_type) == {"onednn"}
    return zip(results, run(nodes, feeds, backends=["numpy"])[0], strict=True)


def assert_same(got, exact):
    assert_allclose(got, exact, 1e-5)
    assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_value(name):
    (x,), feeds = slots(np.tile(SPECIAL, 5))
    y = UNARY[name](x)
    for got, exact in both([y], feeds, y.op_type):
        assert_same(got, exact)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("broadcast", [False, True])
def test_arithmetic(function, broadcast):
    rows, columns = np.meshgrid(SPECIAL, SPECIAL)
    (a, b), feeds = slots(columns, SPECIAL if broadcast else rows)
    y = function(a, b)
    for got, exact in both([y], feeds, y.op_type):
        assert_same(got, exact)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "negative_slope", "gelu"])
def test_gradients_of_activations(name):
    # A pair to a run, since one special value may change how the whole call is computed.
    x, dy = ht.placeholder_op("x"), ht.placeholder_op("dy")
    nodes = ht.gradients(UNARY[name](x), [x], dy)
    fast, plain = (ht.Executor(nodes, backends=[backend]) for backend in ("onednn", "numpy"))
    for value in SPECIAL:
        for gradient in SPECIAL:
            feeds = {x: np.full(19, value), dy: np.full(19, gradient)}
            assert_same(*(e.run(feed_dict=feeds)[0].asnumpy() for e in (fast, plain)))
    assert backends_of(fast, nodes[0].op_type) == {"onednn"}


@pytest.mark.parametrize("residual", [False, True])
def test_the_relu_inside_a_convolution(residual):
    image = SPECIAL.reshape(1, 1, 1, -1)
    (x, w, other), feeds = slots(image, np.ones((1, 1, 1, 1), "f"), np.zeros_like(image))
    y = ht.conv2d_op(x, w)
    nodes = [ht.relu_op(y + other if residual else y), other]
    (got, _), executor = run(nodes, feeds, backends=["onednn"])
    assert backends_of(executor, "Conv2dOp") == {"onednn"} and not backends_of(executor, "ReluOp")
    assert_same(got, np.where(image <= 0, 0, image))


def test_the_relu_inside_a_convolution_on_an_old_processor():
    """There oneDNN uses a matrix product, whose post-ops are written separately."""
    test = f"{__file__}::test_the_relu_inside_a_convolution"
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=env, check=True, timeout=100)


def batch_norm(data, gradient, training=True, scale=(1.5, -2, 0.5), **options):
    (x, dy), feeds = slots(data, gradient)
    parameters = [ht.Variable("scale", scale), ht.init.zeros((len(scale),))]
    y = ht.batch_normalization_op(x, *parameters, training=training, **options)
    return [y, *ht.gradients(y, [x, *parameters], dy)], feeds


def assert_close_by_channel(got, exact, tolerance):
    got, exact = (np.moveaxis(np.float64(a), min(1, a.ndim - 1), 0) for a in (got, exact))
    for ours, theirs in zip(got, exact, strict=True):
        finite = np.isfinite(theirs)
        assert_array_equal(ours[~finite], theirs[~finite])
        assert error(ours[finite], theirs[finite]) < tolerance


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-4), (ml_dtypes.bfloat16, 1e-2)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("where", [0, 1], ids=["x", "dy"])
@pytest.mark.parametrize("value", [nan, inf, -inf, 3e38, -1e20])
def test_batch_norm_with_one_special_value(value, where, training, dtype, tolerance):
    arrays = normal(2, 8, 3, 4, 4).astype(dtype)
    arrays[where, 0, 1, 0, 0] = value
    for got, exact in both(*batch_norm(*arrays, training), "BatchNormGradientOp"):
        assert_close_by_channel(got, exact, tolerance)


@pytest.mark.parametrize("size, eps", [(1e14, 1e-5), (1e30, 1e-5), (8e37, 1e-5), (1e-25, 1e-60)])
@pytest.mark.parametrize("gradient", [1, 1e-15, 1e25])
def test_batch_norm_of_huge_and_tiny_values(size, eps, gradient):
    x, dy = normal(2, 8, 3, 4, 4).clip(-4, 4)
    for got, exact in both(*batch_norm(x * size, dy * gradient, eps=eps), "BatchNormOp"):
        assert_close_by_channel(got, exact, 1e-4)


def test_frozen_batch_norm_keeps_the_signs_of_zeros():
    zeros = np.float32([[0] * 3, [-0.0] * 3])
    pairs = list(both(*batch_norm(zeros, zeros, training=False), "BatchNormGradientOp"))
    for got, exact in pairs[:2]:
        assert_same(got, exact)


@pytest.mark.parametrize("where", [0, 1], ids=["x", "dy"])
@pytest.mark.parametrize("images", [0, slice(None)], ids=["first_image", "every_image"])
def test_batch_norm_with_an_outlier_in_first_place(where, images):
    arrays = normal(2, 61, 1, 128, 128)
    arrays[where, images, 0, 0, 0] = 1e6
    for got, exact in both(*batch_norm(*arrays, scale=[1]), "BatchNormGradientOp"):
        assert error(got, exact) < 1e-4


def test_ordinary_values_never_reach_the_reference(monkeypatch):
    for kind in (BatchNormOp, BatchNormGradientOp, ReluGradientOp):
        monkeypatch.setattr(kind, "evaluate_all", lambda *args: pytest.fail("ran on NumPy"))
    (x, dy), feeds = slots(*normal(2, 8, 3, 4, 4))
    scale = ht.Variable("scale", [1, 0, -1])
    y = ht.relu_op(ht.batch_normalization_op(x * 1e3 + 1e4, scale, None) + x)
    _, executor = run([y, *ht.gradients(y, [x, scale], dy)], feeds, backends=["onednn"])
    for op_type in ("BatchNormOp", "BatchNormGradientOp", "ReluOp", "ReluGradientOp"):
        assert backends_of(executor, op_type) == {"onednn"}


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(1, 32, 5), (33, 32, 3), (1, 33, 2)], {"stride": 2}),
        ([(5, 1, 5, 2), (24, 1, 3, 3), (5, 24, 2, 2)], {"stride": 2, "padding": (0, 2)}),
        ([(3, 3, 1, 1), (1, 3, 6, 1), (3, 1, 3, 1)], {"stride": (3, 2), "padding": (6, 0)}),
    ],
)
@pytest.mark.parametrize("spoiled", [1, 2], ids=["filter", "dy"])
def test_an_infinity_never_meets_the_zeros_of_padding_or_strides(shapes, settings, spoiled):
    arrays = [np.abs(normal(*shape)) for shape in shapes]  # so that no right result is NaN
    arrays[spoiled][0] = inf
    (x, weight, dy), feeds = slots(*arrays)
    y = ht.conv_op(x, weight, **settings)
    for got, exact in both([y, *ht.gradients(y, [x, weight], dy)], feeds, "Conv2dOp"):
        assert_allclose(got, exact, 1e-4, 1e-5)
