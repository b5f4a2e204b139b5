"""Random values, and dropout that shares its draws."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, run, slots

import hetu_bn as ht

SHAPE = (7, 11, 13, 29)
normal_cdf = np.vectorize(lambda x: (1 + math.erf(x / 2**0.5)) / 2)


def samples(shape):
    return [
        ht.normal_sample_op(shape, 3, 2),
        ht.uniform_sample_op(shape, -1, 4),
        ht.randint_sample_op(shape, -2, 5),
    ]


def test_the_distributions_on_each_back_end():
    nodes = samples(SHAPE)
    (normal, uniform, whole), executor = run(nodes, seed=0)
    assert backends_of(executor, "RandomValuesOp") == {"numba"}
    assert [node.dtype for node in nodes] == ["float32", "float32", "int64"]
    for shares in normal_cdf((normal - 3) / 2), (uniform + 1) / 5:
        assert shares.shape == SHAPE
        # Kolmogorov and Smirnov's test, at a level of 0.001.
        gap = np.sort(shares, None) - np.linspace(0, 1, shares.size)
        assert abs(gap).max() < 1.95 / shares.size**0.5
        for axis in range(4):
            assert abs(np.corrcoef(shares.ravel(), np.roll(shares, 1, axis).ravel())[0, 1]) < 0.02
    np.testing.assert_allclose(np.bincount(whole.ravel() + 2) / whole.size, [1 / 7] * 7, atol=0.01)
    assert abs(np.corrcoef(normal.ravel(), uniform.ravel())[0, 1]) < 0.02
    plain, _ = run(nodes, seed=0, backends=["numpy"])
    for got, want in zip((normal, uniform, whole), plain, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_each_run_and_node_draws_anew_and_a_checkpoint_resumes(tmp_path):
    first, second = (ht.uniform_sample_op((4, 5), 0, 1) for _ in range(2))
    nodes = [first, second, first - first]
    (a, b, zeros), executor = run(nodes, seed=1)
    executor.save(tmp_path, "state")
    later = executor.run(convert_to_numpy_ret_vals=True)[0]
    assert len({*a.flat, *b.flat, *later.flat}) == 60 and not zeros.any()
    assert (run(nodes, seed=1)[0][0] == a).all()
    (other, *_), resumed = run(nodes, seed=2)
    assert (other != a).all() and executor.state_dict() == {}
    resumed.load(tmp_path, "state")
    assert (resumed.run()[0].asnumpy() == later).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_node_gives_its_shape_and_type_and_gets_no_gradient(dtype):
    x = ht.placeholder_op("x", dtype=dtype)
    noise = ht.uniform_sample_op(x, 1, 2)
    executor = ht.Executor([noise, *ht.gradients(x * noise, [x])], seed=0)
    for shape in (100, 200), (0, 3), (), (9,):
        values, grad = executor.run("default", None, {x: np.ones(shape)}, True)
        assert (values.shape, values.dtype) == (shape, dtype)
        assert ((values >= 1) & (values < 2)).all() and (grad == values).all()


def test_extreme_limits():
    nodes = [
        ht.uniform_sample_op((9, 9), -3e38, 3e38),
        ht.randint_sample_op((9, 9), 2**53 - 2, 2**53),
    ]
    (wide, large), _ = run(nodes, seed=0)
    assert np.isfinite(wide).all() and wide.min() < -1e38 and wide.max() > 1e38
    assert set(large.flat) == {2**53 - 2, 2**53 - 1}


def test_an_exported_model_draws_from_the_same_distributions(tmp_path):
    ort = pytest.importorskip("onnxruntime")
    x = ht.placeholder_op("x", shape=(None, 100))
    ht.onnx.export(ht.Executor([x]), [x], samples(x), tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    normal, uniform, whole = session.run(None, {"x": np.zeros((400, 100), np.float32)})
    moments = [normal.mean(), normal.std(), uniform.min(), uniform.max(), whole.mean()]
    np.testing.assert_allclose(moments, [3, 2, -1, 4, 1], atol=0.1)
    assert set(whole.flat) == set(range(-2, 5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ht.normal_sample_op((2,), 0, -1), "stddev must be"),
        (lambda: ht.normal_sample_op((None, 2), 0, 1), "shape must be"),
        (lambda: ht.uniform_sample_op((2,), 1, 0), "high must be"),
        (lambda: ht.uniform_sample_op((2,), 0, math.inf), "high must be a finite"),
        (lambda: ht.randint_sample_op((2,), 1, 1), "high must be 2 or more"),
        (lambda: ht.randint_sample_op((2,), 0, 2**60), "low and high must be"),
        (lambda: ht.dropout_op(ht.init.ones((2, 2)), 0.5, shared_axes=[2]), "axis 2 is out"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*test_sampling.py"):
        make()


@pytest.mark.parametrize("axes", [(2, 3), (1, -2, -1), 0])
def test_dropout_shares_a_draw_along_axes(axes):
    (x,), feeds = slots(np.ones((40, 6, 3, 5), np.float32))
    y = ht.dropout_op(x, 0.5, shared_axes=axes, recompute=False, inplace=True)
    (kept, grad), executor = run([y, *ht.gradients(y, [x])], feeds, seed=0)
    assert set(kept.flat) == {0, 2} and (grad == kept).all()
    shared = set(np.arange(4)[axes,].flat)
    assert {axis for axis in range(4) if not np.ptp(kept, axis).any()} == shared
    assert (executor.run("default", None, feeds, True, inference=True)[0] == 1).all()
