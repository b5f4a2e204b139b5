"""The three CuDNN_Batch_Normalization calls, which need no graph."""

import warnings

import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import F32, exact, normal
from support import error

import hetu_bn as ht
from gpu_links import (
    CuDNN_Batch_Normalization,
    CuDNN_Batch_Normalization_gradient,
    CuDNN_Batch_Normalization_inference,
)


def vectors(gpu, *values, dtype=F32):
    return [gpu.cupy.asarray(np.full(3, value, dtype)) for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9, 3), (4, 3, 5), (4, 3, 2, 5), (2, 3, 2, 2, 3)], ids=len)
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(F32, 1e-5), (np.float64, 1e-12), (np.float16, 2e-3), (ml_dtypes.bfloat16, 1e-2)],
)
def test_training_gradient_and_inference(gpu, shape, dtype, limit):
    arrays = [(normal(*shape, seed=seed) * 2 - 1).astype(dtype) for seed in range(4)]
    x, dy, y, dx = map(gpu.cupy.asarray, arrays)
    wide = np.float64 if dtype == np.float64 else F32
    scale, bias, *running, mean, var, dscale, dbias = vectors(gpu, 2, 3, 0, 1, *[9] * 4, dtype=wide)
    CuDNN_Batch_Normalization(x, scale, bias, y, *running, mean, var, 0.25, 0.5)
    CuDNN_Batch_Normalization_gradient(dy, x, scale, dx, dscale, dbias, mean, var, 0.5)
    want, n = exact(*arrays[:2], 2, 3, eps=0.5), x.size / 3
    want += 0.25 * want[4], 0.75 + 0.25 * want[5] * n / (n - 1)
    for got, right in zip((y, dx, dscale, dbias, mean, var, *running), want, strict=True):
        assert error(got.get(), right) < limit
    CuDNN_Batch_Normalization_inference(x, scale, bias, x, mean, var, 0.5)  # in place
    assert error(x.get(), want[0]) < limit
    if not gpu.real:
        assert len(gpu.cudnn.calls) == (3 if len(shape) > 2 else 0)


def test_ndarrays_strides_and_a_stream(gpu):
    array = normal(4, 3, 5)
    outputs = [ht.array(np.ones((1, 3, 1)), "gpu:0", np.float64) for _ in range(4)]
    y, stream = (
        gpu.cupy.asarray(np.zeros((5, 3, 4), F32)).transpose(2, 1, 0),
        gpu.cupy.cuda.Stream(),
    )
    CuDNN_Batch_Normalization(ht.array(array, "gpu:0"), None, None, y, *outputs, stream=stream)
    stream.synchronize()
    want = exact(array, array, 1, 0)
    assert error(y.get(), want[0]) < 1e-5 and error(outputs[3].asnumpy().ravel(), want[5]) < 1e-5
    if not gpu.real:
        assert {used for _, used in gpu.state.launches} == {stream.ptr}


@pytest.mark.parametrize(
    ("array", "means"),
    [(np.ones((1, 3, 1)), 0.1), (np.ones((0, 3, 2)), 0), (np.full((4, 3, 2), np.nan), 0)],
    ids=["one_value", "empty", "nan"],
)
def test_running_statistics_skip_what_would_spoil_them(gpu, array, means):
    x, outputs = gpu.cupy.asarray(array.astype(F32)), vectors(gpu, 0, 1, 0, 0)
    CuDNN_Batch_Normalization(x, None, None, x.copy(), *outputs)
    assert (outputs[0].get() == F32(means)).all() and (outputs[1].get() == 1).all()


def test_bad_arguments_are_named_and_nothing_is_written(gpu):
    x, y = (gpu.cupy.asarray(np.full((4, 3, 2), value, F32)) for value in (1, 7))
    good = dict(zip(("mean", "var"), vectors(gpu, 0, 1), strict=True), input=x, output=y)
    for name, value, kind in [
        ("input", x.get(), TypeError),
        ("input", x.astype(np.int32), TypeError),
        ("input", x.reshape(-1), ValueError),
        ("output", y[:2], ValueError),
        ("var", good["var"][:2], ValueError),
        ("eps", -1, ValueError),
        ("stream", 0, TypeError),
    ]:
        with pytest.raises(kind, match=f"^{name} must"):
            CuDNN_Batch_Normalization_inference(
                bn_scale=None, bn_bias=None, **{**good, name: value}
            )
    assert (y.get() == 7).all()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_variance_beyond_float64_is_saved_as_infinite(gpu, on_gpu):
    """Rank 2, which our own kernels take."""
    if on_gpu:
        functions = CuDNN_Batch_Normalization, CuDNN_Batch_Normalization_gradient
    else:
        pytest.importorskip("platformdirs")
        functions = ht.cpu_links.batch_norm, ht.cpu_links.batch_norm_gradient
    array = gpu.cupy.asarray if on_gpu else np.array
    x, dy = array([[1e200], [-1e200]]), array([[1.0], [0.0]])
    y, dx = array(np.zeros((2, 1))), array(np.zeros((2, 1)))
    *running, mean, var, dscale, dbias = (array(np.zeros(1)) for _ in range(6))
    with warnings.catch_warnings(action="ignore"):  # that the running statistics skip this batch
        functions[0](x, None, None, y, *running, mean, var)
    functions[1](dy, x, None, dx, dscale, dbias, mean, var)
    y, var, dscale = (each.get() if on_gpu else each for each in (y, var, dscale))
    np.testing.assert_allclose([*y.ravel(), *var, *dscale], [1, -1, np.inf, 1])


def test_our_kernels_gradient_does_not_suffer_from_a_mean_saved_in_float32(gpu):
    arrays = (normal(64, 3) * 0.1 + 1e4).astype(F32), normal(64, 3, seed=1) + 1
    x, dy, y, dx = map(gpu.cupy.asarray, [*arrays, *np.zeros((2, 64, 3), F32)])
    *running, mean, var, dscale, dbias = vectors(gpu, *[0] * 6)
    CuDNN_Batch_Normalization(x, None, None, y, *running, mean, var)
    CuDNN_Batch_Normalization_gradient(dy, x, None, dx, dscale, dbias, mean, var)
    for got, right in zip((y, dx, dscale, dbias), exact(*arrays, 1, 0), strict=False):
        assert error(got.get(), right) < 1e-5
