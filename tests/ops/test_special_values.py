"""The right values at NaN, infinity, signed zeros and the ends of a type's range."""

import numpy as np
import pytest
import support
from mpi_support import ROOT, launch, needs_mpi
from numpy.testing import assert_allclose, assert_array_equal
from support import error

import hetu_bn as ht

pytestmark = pytest.mark.filterwarnings("ignore::hetu_bn.core.errors.BatchNormWarning")
inf, nan = np.inf, np.nan


@pytest.fixture(params=[None, ("onednn", "numpy")], ids=["default", "onednn"])
def backends(request):
    return request.param


@pytest.fixture
def run(backends):
    """The values of the nodes that `build` makes from these arrays; lists become float32."""

    def run(build, *arrays):
        inputs, feeds = support.slots(*(np.asarray(x, getattr(x, "dtype", "f")) for x in arrays))
        return support.run(build(*inputs), feeds, inference=False, backends=backends)[0]

    return run


def with_gradients(function, count=1):
    return lambda *xs: [y := function(*xs), *ht.gradients(y, xs[:count])]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_relu_selects_and_does_not_multiply(run):
    _, slope = run(with_gradients(lambda x: ht.sqrt_op(ht.relu_op(x))), [-1, 0, 4])
    assert_array_equal(slope, [0, 0, 0.25])
    (inverse,) = run(lambda x: [1 / ht.relu_op(x)], [-1, -0.0, 4, nan])
    assert_array_equal(inverse, [inf, inf, 0.25, nan])


def test_max_pooling_keeps_nan_and_minus_infinity(run):
    (got,) = run(lambda x: [ht.max_pool_op(x, 2)], [[[nan, 1, 1, nan, -inf, -inf, 2, 3]]])
    assert_array_equal(got.ravel(), [nan, nan, -inf, 3])


def test_gelu_and_means_at_the_largest_numbers(run):
    assert_array_equal(run(lambda x: [ht.gelu_op(x)], [3e38, inf]), np.float32([[3e38, inf]]))
    assert run(lambda x: [x.mean((2, 3))], np.full((1, 1, 2, 2), 3e38, "f"))[0] == np.float32(3e38)


@pytest.mark.parametrize("exponent", [2, np.float32([2] * 3), "node"])
def test_powers_of_zero_and_of_negative_numbers(run, exponent):
    def power(x, node):
        return x ** (node if isinstance(exponent, str) else exponent)

    assert_allclose(run(with_gradients(power), [-2, 0, 3], [2] * 3), [[4, 0, 9], [-4, 0, 6]], 1e-6)


def test_powers_and_their_slopes_at_the_edges(run):
    base, exponent = [0, 0, 0, -2, -2, inf, 1, nan], [0, 1, 3, 3, 0.5, -1, nan, 0]
    y, by_base, by_exponent = run(with_gradients(lambda a, b: a**b, 2), base, exponent)
    assert_allclose(y, [1, 0, 0, -8, nan, 0, 1, 1], 1e-6)
    assert_allclose(by_base[:6], [0, 1, 0, 12, nan, 0], 1e-6)
    assert_array_equal(by_exponent[:5], [0, 0, 0, nan, nan])


def test_comparisons_are_masks(run):
    def masks(loss, ids):
        return [loss * (ids != 0), loss * (ids == 0), loss != loss, (loss > 2) - (loss < 2)]

    results = run(masks, [1, 2, 3, nan], np.int64([5, 0, 2**40, 1]))
    assert_array_equal(results, [[1, 0, 3, nan], [0, 2, 0, nan], [0, 0, 0, 1], [-1, 0, 1, 0]])


def test_integers_are_compared_exactly(run):
    assert_array_equal(run(lambda x: [x == 2**53], np.int64([2**53 + 1, 2**53])), [[0, 1]])
    assert_array_equal(run(lambda x: [x == -1, x < 256], np.uint8([0, 255])), [[0, 0], [1, 1]])


@pytest.mark.parametrize("divisor", [41, 255, 0, -0.0, 1e-40, inf])
def test_division_by_a_number_rounds_once(run, divisor):
    x = np.float32([*range(-300, 300), 1e-40, inf])
    with np.errstate(all="ignore"):
        assert_array_equal(run(lambda x: [x / divisor], x)[0], x / np.float32(divisor))


def test_the_binary_loss_at_infinite_logits(run):
    build = with_gradients(ht.binarycrossentropywithlogits_op)
    results = run(build, [-inf, inf, -inf, inf], [0, 1, 1, 0])
    assert_array_equal(results, [[0, 0, inf, inf], [0, 0, -1, 1]])


@pytest.mark.parametrize(
    "loss",
    [
        ht.softmaxcrossentropy_sparse_op,
        lambda x, y: ht.cross_entropy_op(x, y, ignore_index=-1, reduction="none"),
        lambda x, y: ht.softmaxcrossentropy_op(x, (y[:, None] == [0, 1]).astype("float32")),
    ],
    ids=["sparse", "cross_entropy_op", "dense"],
)
def test_cross_entropy_at_infinite_logits(run, loss):
    logits = [[0, -inf], [0, -inf], [inf, 0], [inf, 0], [-inf, -inf], [nan, inf]]
    got, slope = run(with_gradients(loss), logits, [0, 1, 0, 1, -1, -1])
    assert_array_equal(got, [0, inf, 0, inf, 0, 0])  # the last two rows are ignored
    assert_array_equal(slope, [[0, 0], [1, -1], [0, 0], [1, -1], [0, 0], [0, 0]])


NORMS = {
    "batch": (lambda x: ht.batch_normalization_op(x, None, None), (0, 2, 3)),
    "layer": (lambda x: ht.layer_normalization_op(x, *map(ht.init.ones, [(8,)] * 2)) - 1, (3,)),
    "instance": (ht.instance_normalization2d_op, (2, 3)),
    "group": (lambda x: ht.group_normalization_op(x, 1), (1, 2, 3)),
    "ghost": (lambda x: ht.batch_normalization_op(x, None, None, virtual_batch_size=1), (2, 3)),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("size", [1e19, 1e30, 3e38, 1e154, 1e160, 1.7e308])
def test_norms_of_huge_values(run, name, size):
    (norm, axes), dtype = NORMS[name], np.float32 if size < 1e39 else np.float64
    unit, dy = normal(2, 3, 5, 8).clip(-1, 1).astype(dtype), normal(2, 3, 5, 8, seed=1)
    unit[0, 0, 0] = [1] * 7 + [-1]  # further from its mean than the type can hold
    x = unit * dtype(size)
    y, dx = run(lambda x, dy: [y := norm(x), *ht.gradients(y, [x], dy)], x, dtype(dy * size**0.5))
    exact = np.float64(x) / size
    std = exact.std(axes, keepdims=True)
    xhat = (exact - exact.mean(axes, keepdims=True)) / std
    slope = dy - dy.mean(axes, keepdims=True) - xhat * (dy * xhat).mean(axes, keepdims=True)
    assert error(y, xhat) < 1e-6
    assert error(dx, slope / std / size**0.5) < 1e-5


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_a_huge_constant(run, name):
    x, dy = np.full((2, 3, 5, 8), 1.1e308), np.float64(normal(2, 3, 5, 8))

    def build(x, dy):
        return [y := NORMS[name][0](x), *ht.gradients(y, [x], dy)]

    y, dx = run(build, x, dy)
    assert not y.any() and error(dx, run(build, x * 0, dy)[1]) < 1e-12


@pytest.mark.parametrize("name", NORMS)
def test_higher_derivatives_of_norms_of_huge_values(run, name):
    def build(x, size, dy, u):
        (dx,) = ht.gradients(NORMS[name][0](x * size), [x], dy)
        second = ht.gradients(dx, [x, dy], u)
        return [*second, *ht.gradients(second[0], [x], u)]

    x, dy, u = np.float64(normal(3, 2, 3, 5, 8))
    # Their sizes keep what flows between the norm's own nodes within float64.
    got = run(build, x, np.float64(2.0**520), dy * 2.0**300, u * 2.0**50)
    expected = run(build, x, np.float64(2.0**50), dy * 2.0**300, u * 2.0**50)
    assert max(map(error, got, expected)) < 1e-12


@pytest.mark.parametrize(
    "build",
    [
        *(norm for norm, _ in NORMS.values()),
        lambda x: ht.batch_normalization_op(x, None, None).save_var,
        lambda x: ht.norm_op(x, 1),
        lambda x: ht.cross_entropy_op(x, x.argmax(1)),
        lambda x: ht.atan2_op(x, x * x) + ht.asinh_op(x),
    ],
)
def test_ordinary_values_pass_the_numerics_check(build):
    (x,), feeds = support.slots(normal(2, 3, 5, 8))
    nodes = [y := build(x), *(slope := ht.gradients(y * y, [x])), *ht.gradients(slope[0] ** 2, [x])]
    values, _ = support.run(nodes, feeds, inference=False, backends=["numpy"], check_numerics=True)
    assert all(np.isfinite(value).all() for value in values)


def test_a_variance_beyond_float64_is_infinite_and_is_not_blended_in():
    (x,), feeds = support.slots(np.array([[1e200, 1], [-1e200, 3]]))
    y = ht.batch_normalization_op(x, None, None, training=True, name="bn")
    executor = ht.Executor([y.save_var])
    with pytest.warns(ht.BatchNormWarning):
        assert executor.run(feed_dict=feeds)[0].asnumpy().tolist() == [inf, 1]
    np.testing.assert_allclose(executor.state_dict()["bn_running_var"], [1, 1.1])


def test_batch_norm_with_an_infinite_scale(run):
    build = with_gradients(lambda x, scale: ht.batch_normalization_op(x, scale, None))
    y, _ = run(build, [[0.1] * 2, [0.2] * 2, [0.7] * 2], [inf, -inf])
    assert_array_equal(y, [[-inf, inf], [-inf, inf], [inf, -inf]])


@pytest.mark.slow
@needs_mpi
def test_ranks_pool_a_variance_beyond_float64():
    assert launch(2, "-W", "ignore", ROOT / "tests" / "ranks" / "huge_values.py") == (0, "")


@pytest.mark.parametrize(("size", "p"), [(1e200, 2), (1e-200, 2), (np.float32(1e30), 20), (0, 3)])
def test_the_length_of_a_huge_or_tiny_vector(run, size, p):
    x = np.array([3, -4], "f" if isinstance(size, np.float32) else "d")
    length, slope = run(with_gradients(lambda x: ht.norm_op(x, 0, p)), x * size)
    assert_allclose(length, np.linalg.norm(x, p) * size, 1e-6)
    assert_allclose(slope, np.sign(x * size) * (abs(x) / np.linalg.norm(x, p)) ** (p - 1), 1e-5)
    assert run(lambda x: [ht.norm_op(x, 0, p)], x * inf)[0] == inf
