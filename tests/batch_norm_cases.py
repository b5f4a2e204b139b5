"""Batch norm's accuracy table, as checks that any device can run.

Each takes a Target: executor options, the back ends that may run batch norm, and the tolerance.
"""

import functools
import warnings
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
from support import error, slots

import hetu_bn as ht

F32 = np.float32
KERNELS = {"BatchNormOp", "BatchNormGradientOp", "BatchNormDoubleGradientOp"}


@dataclass
class Target:
    options: dict
    backends: set
    tolerance: float = 1e-5
    # Back ends for what `backends` is known to decline: masks, half precision, empty batches.
    fallbacks: set = field(default_factory=set)

    def executor(self, nodes):
        return ht.Executor(nodes, **self.options)

    def run(self, executor, feeds, inference=False, unusual=False, name="default"):
        values = executor.run(name, None, feeds, True, inference)
        ran = {step.backend for step in executor.plan(name).steps if step.op_type in KERNELS}
        assert ran and ran <= self.backends | (self.fallbacks if unusual else set())
        return values


def exact(x, dy, scale, bias, axis=1, eps=1e-5, mask=None):
    """y, dx, dscale, dbias, mean and variance, in float64."""
    x, dy = (np.moveaxis(a.astype(np.float64), axis, -1) for a in (x, dy))
    kept = np.ones(x.shape) if mask is None else np.moveaxis(mask != 0, axis, -1)
    over = tuple(range(x.ndim - 1))
    n = kept.sum(over)
    first = x.reshape(-1, x.shape[-1])[0]
    drift = ((x - first) * kept).sum(over) / n
    var = ((x - first - drift) ** 2 * kept).sum(over) / n
    xhat = (x - first - drift) / np.sqrt(var + eps)
    dscale, dbias = (dy * xhat).sum(over), dy.sum(over)
    dx = scale / np.sqrt(var + eps) * (dy - kept * (dbias + xhat * dscale) / n)
    y = xhat * scale + bias
    return np.moveaxis(y, -1, axis), np.moveaxis(dx, -1, axis), dscale, dbias, first + drift, var


class Layer:
    """One batch norm with its gradients."""

    def __init__(self, target, x, dy=None, scale=None, bias=None, mask=None, **keywords):
        axis = -1 if keywords.get("data_format", "NC").upper() in LAST else 1
        channels = x.shape[axis]
        wide = np.float64 if x.dtype == np.float64 else F32
        self.scale = np.linspace(0.5, 2, channels) if scale is None else np.array(scale)
        self.bias = np.linspace(-1, 1, channels) if bias is None else np.array(bias)
        self.scale, self.bias = self.scale.astype(wide), self.bias.astype(wide)
        if dy is None:
            dy = np.random.default_rng(7).standard_normal(x.shape).astype(x.dtype)
        self.target, self.axis, self.mask = target, axis, mask
        self.unusual = mask is not None or x.dtype != F32 or not x.size
        (self.x, self.dy), self.feeds = slots(x, dy)
        if mask is not None:
            keywords["mask"] = ht.placeholder_op("mask")
            self.feeds[keywords["mask"]] = mask
        weights = [ht.Variable(n, v, dtype=wide) for n, v in [("s", self.scale), ("b", self.bias)]]
        y = self.y = ht.batch_normalization_op(self.x, *weights, name="bn", **keywords)
        grads = ht.gradients(y, [self.x, *weights], self.dy)
        self.executor = target.executor([y, *grads, y.save_mean, y.save_var])

    def run(self, x=None):
        """y, dx, dscale, dbias, mean, variance."""
        if x is not None:
            self.feeds[self.x] = x
        return self.target.run(self.executor, self.feeds, unusual=self.unusual)

    def running(self):
        state = self.executor.state_dict()
        return state["bn_running_mean"], state["bn_running_var"]

    def check(self, tolerance=None):
        x, dy = self.feeds[self.x], self.feeds[self.dy]
        mask = None if self.mask is None else np.broadcast_to(self.mask, x.shape)
        got, want = self.run(), exact(x, dy, self.scale, self.bias, self.axis, mask=mask)
        assert got[0].dtype == got[1].dtype == x.dtype
        assert {value.dtype for value in got[2:]} == {self.scale.dtype}
        for index, (value, right) in enumerate(zip(got, want, strict=True)):
            limit = tolerance if tolerance and index < 2 else self.target.tolerance
            # The mean is judged against the spread too, since it may be close to 0.
            spread = np.sqrt(want[5]).max() if index == 4 else 0
            assert np.abs(value - right).max() <= limit * (np.abs(right).max() + spread), index
        return got


LAST = {"NHWC", "NLC", "NDHWC"}


def both_layouts(*arrays):
    yield "NCHW", arrays
    yield "NHWC", [np.ascontiguousarray(np.moveaxis(array, 1, -1)) for array in arrays]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=F32)


def rounding(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def large_mean(target):
    for data_format, (x,) in both_layouts(1e4 + normal(32, 4, 32, 32)):
        var = Layer(target, x, data_format=data_format).check()[5]
        np.testing.assert_allclose(var, 1, atol=0.03)


def constant_input(target):
    for data_format, (x,) in both_layouts(np.full((32, 4, 32, 32), 100.1, F32)):
        layer = Layer(target, x, data_format=data_format)
        y, *_, var = layer.run()
        assert (np.moveaxis(y, layer.axis, -1) == layer.bias).all()
        assert (var == 0).all()


@functools.cache
def _long_problem():
    x, dy = np.random.default_rng(0).random((2, 17, 2, 1024, 1024), dtype=F32)
    # Worked out a channel at a time, to spare memory.
    return x, dy, [exact(x[:, c : c + 1], dy[:, c : c + 1], 1.5, 0.5)[:2] for c in range(2)]


def long_sums(target):
    x, dy, want = _long_problem()
    for data_format, arrays in both_layouts(x, dy):
        layer = Layer(target, *arrays, scale=[1.5] * 2, bias=[0.5] * 2, data_format=data_format)
        for index, got in enumerate(layer.run()[:2]):
            for c in range(2):
                channel = np.moveaxis(got, layer.axis, 1)[:, c : c + 1]
                assert error(channel, want[c][index]) < target.tolerance


def half_precision_with_large_variance(target):
    layer = Layer(target, (300 * normal(32, 4, 16, 16)).astype(np.float16), momentum=1.0)
    layer.check(2 * rounding(np.float16))
    assert layer.running()[1].dtype == F32
    np.testing.assert_allclose(layer.running()[1], 9e4, rtol=0.06)


def frozen_gradient(target):
    x = normal(4, 1, 3)
    var = ht.Variable("var", [3.5], trainable=False)
    layer = Layer(target, x, np.ones_like(x), [3], training=False, running_var=var, eps=0.5)
    np.testing.assert_allclose(layer.run()[1], 1.5, rtol=1e-6)
    assert layer.executor.state_dict()["var"] == 3.5


def gradients_of_given_statistics(target):
    (x, mean, var), feeds = slots(F32([1, 3]), F32([0]), F32([3.5]))
    y = ht.batch_norm_with_stats_op(x, mean, var, eps=0.5)
    values = target.executor(ht.gradients(y, [mean, var])).run("default", None, feeds, True)
    np.testing.assert_allclose(values, [[-1], [-0.25]], rtol=1e-6)


def running_variance_conventions(target):
    for unbiased, expected in [(True, 1.1), (False, 1.0)]:
        layer = Layer(target, F32([[0], [2]]), unbiased_running_var=unbiased)
        layer.run()
        np.testing.assert_allclose(layer.running(), [[0.1], [expected]], rtol=1e-6)


def one_value_per_channel(target):
    layer = Layer(target, F32([[5, -7]]), F32([[3, 4]]))
    with pytest.warns(ht.BatchNormWarning, match="one value") as caught:
        layer.run()
        y, dx, dscale, dbias, *_ = layer.run()
    assert len(caught) == 1
    assert (y == layer.bias).all() and not dx.any() and not dscale.any()
    assert dbias.tolist() == [3, 4]
    np.testing.assert_allclose(layer.running(), [[0.95, -1.33], [1, 1]], rtol=1e-6)


def empty_batch(target):
    layer = Layer(target, np.zeros((0, 2, 3, 3), F32))
    y, dx, dscale, dbias, *_ = layer.run()
    assert y.shape == dx.shape == (0, 2, 3, 3)
    assert dscale.tolist() == dbias.tolist() == [0, 0]
    assert np.array(layer.running()).tolist() == [[0, 0], [1, 1]]


def non_finite_batch(target):
    for poison in (np.nan, np.inf, -np.inf):
        for place in [(0, 1, 0), (3, 1, 20)]:
            x = normal(8, 3, 40)
            x[place] = poison
            layer = Layer(target, x)
            with pytest.warns(ht.BatchNormWarning, match="channels 1;"):
                y = layer.run()[0]
            assert not np.isfinite(y[:, 1]).any() and np.isfinite(y[:, ::2]).all()
            mean, var = layer.running()
            assert (mean[1], var[1]) == (0, 1) and mean[::2].all() and np.isfinite(var).all()


def awkward_feeds(target):
    x, dy = normal(6, 40, 9, 9), np.broadcast_to(normal(6, 1, 9, 9, seed=1), (6, 40, 9, 9))
    want = Layer(target, x.copy(), dy.copy()).run()
    x.flags.writeable = False
    for variant in (x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4")):
        before = variant.copy()
        got = Layer(target, x, dy).run(variant)
        np.testing.assert_array_equal(variant, before)
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(a, b)


def in_place_with_any_scale(target):
    for scale in ([-1, 0, 1e-6], [-1, 0.5, 2]):
        results = []
        for inplace in (False, True):
            (x, dy), feeds = slots(normal(8, 3, 9, 9), normal(8, 3, 9, 9, seed=1))
            weights = ht.Variable("s", scale), ht.Variable("b", [0.3, -0.2, 0.1])
            y = ht.batch_normalization_op(x * 2, *weights, inplace=inplace)
            grads = ht.gradients(ht.leaky_relu_op(y, 0.1), [x, *weights], dy)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results.append(target.run(target.executor(grads), feeds))
            assert all(0 in scale and "channel 1" in str(warning.message) for warning in caught)
        for got, want in zip(*results, strict=True):
            assert error(got, want) < 1e-5


def statistics_update_once(target):
    (x,), feeds = slots(F32([[0], [2]]))
    y = ht.batch_normalization_op(x, ht.init.ones((1,)), None, name="bn")
    for fetches in ([ht.optim.SGDOptimizer().minimize(y * y * y)], [y, y]):
        executor = target.executor(fetches)
        target.run(executor, feeds)
        np.testing.assert_allclose(executor.state_dict()["bn_running_mean"], [0.1], rtol=1e-6)


def folding_spares_a_shared_convolution(target):
    (x,), feeds = slots(normal(2, 3, 8, 8))
    weight = ht.Variable("w", normal(4, 3, 3, 3, seed=1))
    stats = {
        "running_mean": ht.Variable("m", [1, 2, 3, 4]),
        "running_var": ht.Variable("v", [4] * 4),
    }
    conv = ht.conv2d_op(x, weight)
    for other in (conv, ht.conv2d_op(x, weight)):
        out = ht.batch_normalization_op(conv, None, None, eps=0, **stats) + other
        (got,) = target.executor([out]).run("default", None, feeds, True)
        (plain,) = target.executor([conv]).run("default", None, feeds, True)
        assert error(got, (plain - F32([1, 2, 3, 4])[:, None, None]) / 2 + plain) < 1e-5


def masked_padding(target):
    for padding in (0, np.nan):
        x, mask = F32([[2], [4], [padding], [padding]]), F32([[1], [1], [0], [0]])
        layer = Layer(target, x, F32([[1], [-2], [0], [0]]), mask=mask)
        _, dx, dscale, _, mean, var = layer.run()
        assert (mean, var) == (3, 1)
        assert np.isfinite(dx).all() and np.isfinite(dscale).all()
        np.testing.assert_allclose(layer.running(), [[0.3], [1.1]], rtol=1e-6)


TABLE = [
    large_mean,
    constant_input,
    long_sums,
    half_precision_with_large_variance,
    frozen_gradient,
    gradients_of_given_statistics,
    running_variance_conventions,
    one_value_per_channel,
    empty_batch,
    non_finite_batch,
    awkward_feeds,
    in_place_with_any_scale,
    statistics_update_once,
    folding_spares_a_shared_convolution,
    masked_padding,
]


def random_problem(target, seed):
    """Any shape, layout, type, offset and spread, with or without a mask."""
    rng = np.random.default_rng(seed)
    dtype = [F32, F32, np.float64, np.float16, ml_dtypes.bfloat16][seed % 5]
    rank = rng.integers(2, 6)
    sizes = {2: [], 3: [1, 5, 16, 33, 700], 4: [1, 3, 7, 24], 5: [1, 2, 5, 9]}[rank]
    spatial = [int(rng.choice(sizes)) for _ in range(rank - 2)]
    batch = rng.choice([6, 13, 32] if spatial else [6, 37, 2000])
    channels, last = rng.choice([1, 2, 3, 8, 16, 17, 31, 130]), rng.random() < 0.5
    shape = (batch, *spatial, channels) if last else (batch, channels, *spatial)
    half = dtype not in (F32, np.float64)
    spread = 10 ** rng.uniform(*((-1, 2) if half else (-3, 6)))
    offset = spread * rng.choice([0, -3, 10] if half else [0, -3, 1e3, -1e5])
    x = (offset + spread * rng.standard_normal(shape)).astype(dtype)
    dy = (rng.choice([0, 5]) + rng.standard_normal(shape)).astype(dtype)
    mask = None
    if rng.random() < 0.25:
        mask = (rng.random([size if rng.random() < 0.7 else 1 for size in shape]) < 0.7).astype(F32)
        mask[:4] = 1
    layer = Layer(target, x, dy, mask=mask, data_format="nhwc" if last else "nchw")
    layer.check(2 * rounding(dtype) if half else 1e-10 if dtype == np.float64 else None)
