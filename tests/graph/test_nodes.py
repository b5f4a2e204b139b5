"""A node's shape, methods and comparisons, and what a result can do."""

import operator
from collections.abc import Iterable

import ml_dtypes
import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import backends_of, run, slots

import hetu_bn as ht

X = np.random.default_rng(0).normal(size=(3, 4, 5))
METHODS = [
    *(operator.methodcaller(name) for name in ("sum", "mean", "max", "min", "argmax", "transpose")),
    lambda x: x.sum((0, -1), keepdims=True),
    lambda x: x.mean(axis=1),
    lambda x: x.max(-1, keepdims=True),
    lambda x: x.min(()),
    lambda x: x.argmax(-2),
    lambda x: x[0, 0].argmax(0),
    lambda x: x.reshape(-1, 6),
    lambda x: x.reshape((60,)),
    lambda x: x[:1, :1, :1].reshape(()),
    lambda x: x.transpose(1, -1, 0),
    lambda x: x.transpose([2, 0, 1]).T,
    lambda x: (x * 9).astype(np.int16).max(0),
    lambda x: ((x > 0) & ~(x >= 1) | (x < -1)).sum(1),
    lambda x: (x <= x[0]).max(2),
    lambda x: (x[0] != x).min(),
]


@pytest.mark.parametrize("method", METHODS, ids=range(len(METHODS)))
def test_methods_mean_what_numpys_do(method):
    x = ht.placeholder_op("x", shape=X.shape, dtype=X.dtype)
    node, expected = method(x), method(X)
    (value,), _ = run([node], {x: X}, backends=["numpy"])
    assert (node.shape, node.ndim, node.dtype) == (expected.shape, expected.ndim, expected.dtype)
    np.testing.assert_allclose(value, expected, 1e-14, strict=True)


def test_extremes_share_the_gradient_among_ties():
    def ours(x):
        return x.max((0, 2)) * x.min()

    assert_agrees(ours, lambda x: x.amax((0, 2)) * x.min(), [X.round()], backends=["numpy"])


@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        *(pytest.param(t, marks=pytest.mark.slow) for t in (ml_dtypes.bfloat16, "i8", "u1", bool)),
    ],
)
def test_compiled_reductions_agree_with_numpy_on_ties_layouts_and_special_values(dtype):
    rng = np.random.default_rng(1)
    values = rng.integers(0, 3, (37, 1, 3, 701)).astype(np.float32)
    if np.dtype(dtype).kind not in "iub":
        values[rng.random(values.shape) < 0.001] = np.nan
        values[3], values[5, 0, 1, -1] = -np.inf, np.inf
    (x,), feeds = slots(values.astype(dtype))
    turned = x.transpose(3, 1, 0, 2)
    nodes = [x.argmax(0), x.argmax(1), x.argmax(3), turned.argmax(0), turned.argmax(2), x.argmax()]
    nodes += [x.max(0), turned.min(0), ht.reduce_mul_op(x[..., :20], -1), x[:0].argmax(-1)]
    got, executor = run(nodes, feeds, num_threads=3)
    for kind in "ArgmaxOp", "ReduceMaxOp", "ReduceMinOp", "ReduceMulOp":
        assert backends_of(executor, kind) == {"numba"}
    for value, want in zip(got, run(nodes, feeds, backends=["numpy"])[0], strict=True):
        np.testing.assert_array_equal(np.float64(value), np.float64(want), strict=True)


def test_a_shape_is_known_as_far_as_it_can_be():
    x = ht.placeholder_op("x", shape=(None, 3, 8))
    assert (x[:, 1:, None].shape, x.sum(0).shape, x.sum().ndim) == ((None, 2, 1, 8), (3, 8), 0)
    unknown = ht.relu_op(ht.placeholder_op("x"))
    assert unknown.shape is unknown.ndim is None
    with pytest.raises(ht.GraphError, match="write -1"):
        x.reshape(x.shape[0], 24)
    with pytest.raises(ht.ShapeError, match="(?s)axis 3 is out of range.*x.max"):
        x.max(3)


def test_a_node_is_not_iterable():
    x = ht.placeholder_op("x")
    assert not isinstance(x, Iterable)
    for use in list, np.stack, lambda node: 1 in node:
        with pytest.raises(TypeError):
            use(x)


def test_an_op_of_ones_own_may_have_attributes_with_the_methods_names():
    class Centered(ht.Op):
        def __init__(self, node):
            self.shape = [-1, 2]
            super().__init__(Centered, [node])
            self.mean, self.T, self.ndim = 3.0, "temperature", 7

        def infer_shape(self, input_shapes):
            return input_shapes[0]

        def compute(self, input_vals, output_val, stream_handle=None):
            output_val[:] = input_vals[0].asnumpy() - self.mean

    node = Centered(ht.Variable("x", [4, 6]))
    assert (node.shape, node.T, node.ndim) == ([-1, 2], "temperature", 7)
    (mean,), _ = run([ht.reduce_mean_op(node, None)], backends=["numpy"])
    assert mean.tolist() == [2]


def test_equality_is_a_mask_in_a_graph_and_identity_as_a_truth_value():
    a, b = ht.Variable("a", [1, 0, 2]), ht.Variable("b", [1, 1])
    before = ht.relu_op(a).id
    assert a in [b, None, "a", 3, a] and b not in [a] and [b, a].index(a) == 1 and a != b
    assert ht.relu_op(a).id == before + 1
    (kept, share), _ = run([(a + 1) * (a != 0), (a == a[::-1]).mean()], backends=["numpy"])
    assert kept.tolist() == [2, 0, 3] and share == np.float32(1 / 3)


@pytest.mark.parametrize("as_numpy", [False, True])
def test_a_result_formats_indexes_and_has_an_item(as_numpy):
    w = ht.Variable("w", [[0.5, 2], [1, 3]])
    nodes = [w.mean(), ht.reduce_mean_op(w, None), w.argmax(), w]
    *means, place, matrix = ht.Executor(nodes, backends=["numpy"]).run(
        convert_to_numpy_ret_vals=as_numpy
    )
    for mean in means:
        assert (f"{mean:.2f}", mean.item(), float(mean)) == ("1.62", 1.625, 1.625)
    assert (f"{place:d}", place.item(), int(place)) == ("3", 3, 3)
    assert matrix[1, 0] == 1 and matrix[:, 1].tolist() == [2, 3] and means[1][0] == 1.625
    with pytest.raises(ValueError, match="size 1"):
        matrix.item()
