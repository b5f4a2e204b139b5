"""The accuracy table and random problems on each CPU back end, and on several threads."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import (
    F32,
    TABLE,
    Layer,
    Target,
    both_layouts,
    normal,
    random_problem,
    rounding,
)

import hetu_bn as ht

TARGETS = {
    "default": Target({}, {"numba"}),
    "onednn": Target({"backends": ("onednn", "numpy")}, {"onednn"}, 2e-3, fallbacks={"numpy"}),
    "numpy": Target({"backends": ("numpy",)}, {"numpy"}),
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@each_target
@pytest.mark.parametrize(
    "check",
    [pytest.param(c, marks=[pytest.mark.slow] * (c.__name__ == "long_sums")) for c in TABLE],
    ids=lambda check: check.__name__,
)
def test_table(check, target):
    check(target)


@each_target
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_problems(target, seed):
    random_problem(target, seed)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("seed", range(60, 80))
def test_any_thread_count(threads, seed):
    random_problem(Target({"num_threads": threads}, {"numba"}), seed)


@pytest.mark.parametrize("name", ["default", "numpy"])
def test_outliers_and_extreme_magnitudes(name):
    outlier = normal(64, 3, 32, 32)
    outlier[0, :, 0, 0] = 1e6  # the value that the sums are taken about
    for array in (
        outlier,
        1e18 * normal(8, 3, 9, 9),
        1e-15 * normal(8, 3, 9, 9),
        normal(2, 5, 1, 1),
    ):
        for data_format, (x,) in both_layouts(array):
            Layer(TARGETS[name], x, data_format=data_format).check()


@each_target
def test_large_mean_in_the_gradient(target):
    x = normal(32, 4, 16, 16)
    Layer(target, x, 1e3 + normal(*x.shape, seed=1)).check()


def test_variance_that_overflows_float32_is_skipped():
    layer = Layer(TARGETS["default"], 1e30 * normal(8, 2, 5))
    with pytest.warns(ht.BatchNormWarning, match="channels 0, 1"):
        y = layer.run()[0]
    assert np.isfinite(y).all()
    assert layer.running()[1].tolist() == [1, 1]


@each_target
def test_nan_survives_a_fused_relu(target):
    x = ht.placeholder_op("x")
    y = ht.relu_op(ht.batch_normalization_op(x, None, None))
    (value,) = target.run(target.executor([y]), {x: F32([[np.nan], [-np.inf], [2]])}, True)
    np.testing.assert_allclose(value, [[np.nan], [0], [2]], rtol=1e-5)


@each_target
@pytest.mark.parametrize("shape", [(0, 1), (2, 3, 0), (0, 3, 40)])
def test_every_kind_of_empty_input(shape, target):
    y, dx, dscale, dbias, *_ = Layer(target, np.zeros(shape, F32)).run()
    assert y.shape == dx.shape == shape and not dscale.any() and not dbias.any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_runs_on_onednn(dtype):
    target = dataclasses.replace(TARGETS["onednn"], fallbacks=set())
    for data_format, (x,) in both_layouts((20 + 3 * normal(16, 5, 40, 40)).astype(dtype)):
        Layer(target, x, data_format=data_format).check(2 * rounding(dtype))
