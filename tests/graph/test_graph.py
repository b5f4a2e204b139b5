"""Nodes, gradients and users' own ops."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht


class Cube(ht.Op):
    def __init__(self, node):
        super().__init__(Cube, [node], None)

    def infer_shape(self, input_shapes):
        return input_shapes[0]

    def gradient(self, output_grad):
        return [output_grad * self.inputs[0] ** 2 * 3]

    def compute(self, input_vals, output_val, stream_handle=None):
        output_val[:] = input_vals[0].asnumpy() ** 3


def test_nodes_are_immutable_and_have_no_truth_value():
    x = ht.placeholder_op("x")
    for node in (x, ht.relu_op(x), Cube(x)):
        with pytest.raises(AttributeError):
            node.inputs = ()
        with pytest.raises(TypeError, match="truth value"):
            bool(node)


def test_node_attributes():
    x = ht.placeholder_op("x")
    with ht.context("gpu:1"):
        inside = ht.relu_op(x)
        assert ht.relu_op(x, ctx=ht.cpu()).ctx == ht.cpu()
    assert (inside.ctx, inside.op_type, inside.inputs) == (ht.gpu(1), "ReluOp", (x,))
    assert x.ctx is None and ht.get_current_context() is None


def test_operators():
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([0.5, 2])
    (x, y), feeds = slots(a, b)

    def formula(x, y):
        return (2 - x) * y / (x + 1) ** 2 + (-x) @ x - 3 / y + b * x - x / 4 + 2**y

    assert error(run([formula(x, y)], feeds)[0][0], formula(a, b)) < 1e-6


def test_known_shapes_are_checked_at_definition():
    x = ht.placeholder_op("x", shape=(None, 3, 8, 8))
    conv = ht.conv2d_op(x, ht.init.ones((4, 3, 3, 3)))
    assert conv.static_shape == (None, 4, 6, 6)
    flat = ht.array_reshape_op(conv + conv, (-1, 144))
    with pytest.raises(ht.ShapeError, match="144.*100") as caught:
        ht.matmul_op(flat, ht.init.ones((100, 2)))
    assert "ht.matmul_op(flat" in str(caught.value)
    with pytest.raises(ht.ShapeError, match=r"expected shape \(None, 3, 8, 8\)"):
        run([conv], {x: np.ones((2, 3, 8, 9))})


def test_gradients_with_seeds_lists_and_unrelated_inputs():
    (x, other, seed), feeds = slots(np.float32([1, 2]), np.float32([5]), np.float32([3, -1]))
    grads, _ = run(ht.gradients([x * x, x * 4], [x, other], [seed, None]), feeds)
    assert [grad.tolist() for grad in grads] == [[10, 0], [0]]


def test_a_variable_copies_its_value():
    value = np.ones(2)
    node = ht.Variable("v", value)
    value[:] = 0
    (got,), _ = run([node])
    assert got.tolist() == [1, 1] and got.dtype == np.float32


def test_own_op_between_fast_kernels():
    (x,), feeds = slots(np.random.default_rng(0).standard_normal((2, 3, 5, 5), dtype=np.float32))
    conv = ht.conv2d_op(x, ht.init.he_normal((4, 3, 3, 3)))
    results = []
    for cubed in (Cube(conv), conv**3):
        values, executor = run([cubed, *ht.gradients(cubed, [x])], feeds, seed=0)
        results.append(values)
    for got, want in zip(*results, strict=True):
        assert error(got, want) < 1e-6
    assert "Cube(conv)" in str(Cube(conv).origin)


def test_own_op_with_a_malformed_gradient_is_named():
    class Short(Cube):
        def gradient(self, output_grad):
            return output_grad

    x = ht.placeholder_op("x")
    with pytest.raises(ht.GraphError, match="must return a list"):
        ht.gradients(Short(x), [x])


def test_arrays():
    a = ht.array([[1, 2], [3, 4]], ht.cpu())
    b = ht.empty((2, 2))
    a.copyto(b)
    a[:] = 0
    assert np.asarray(b).tolist() == np.from_dlpack(b).tolist() == [[1, 2], [3, 4]]
    assert (b.dtype, b.ctx, b.shape) == (np.float32, ht.cpu(), (2, 2))


def test_dropout():
    (x,), feeds = slots(np.ones((100, 100), np.float32))
    y = ht.dropout_op(x, 0.8)
    executor = ht.Executor({"train": [y, *ht.gradients(y, [x])], "test": [y]}, seed=0)
    (first, grad), (second, _) = (executor.run("train", None, feeds, True) for _ in range(2))
    assert set(first.ravel()) == {0, 1.25} and abs(first.mean() - 1) < 0.02
    assert (first == grad).all() and (first != second).any()
    assert (executor.run("test", None, feeds, True)[0] == 1).all()
