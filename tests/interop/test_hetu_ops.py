"""Hetu's spellings, against PyTorch to the second derivative."""

import inspect
import math

import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import error, run, slots

import hetu_bn as ht

torch = pytest.importorskip("torch")
F = torch.nn.functional
rng = np.random.default_rng(0)
A, B, CUBE = rng.normal(size=(4, 5)), rng.normal(size=(4, 5)), rng.normal(size=(3, 4, 5))
P, Q = rng.uniform(0.1, 0.9, (2, 4, 5))
MASK, LABELS = np.float32(A > 0), np.array([4, 0, 2, 2])
ZEROS = A * [[1, 1, 1, 1, 1], [0, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]


def fixed(array):
    return ht.Variable("fixed", array, trainable=False)


def t(array):
    return torch.tensor(array)


# fmt: off
ROWS = {
    "sign": (lambda x: ht.sign_op(x) * x, torch.abs, [A]),
    "floor": (lambda x: ht.floor_op(x) * x, lambda x: x.floor() * x, [A * 3]),
    "sin": (ht.sin_op, torch.sin, [A]),
    "cos": (ht.cos_op, torch.cos, [A]),
    "pow": (lambda x: ht.pow_op(x, 1.5), lambda x: x**1.5, [P]),
    "const_pow": (lambda x: ht.const_pow_op(x, 2.3), lambda x: 2.3**x, [A]),
    "bool": (lambda x: ht.bool_op(x) * x, torch.relu, [A]),
    "mask": (lambda x: ht.mask_op(x, fixed(MASK)), lambda x: x * t(MASK), [B]),
    "masked_fill": (lambda x: ht.masked_fill_op(x, fixed(MASK[0]), -2.5),
                    lambda x: x.masked_fill(t(MASK[0] > 0), -2.5), [B]),
    "where_const": (lambda x: ht.where_const_op(fixed(MASK), x, 3),
                    lambda x: torch.where(t(MASK > 0), x, 3), [B]),
    "div_handle_zero": (ht.div_handle_zero_op, lambda a, b: a / torch.where(b == 0, 1, b),
                        [B, P * MASK]),
    "reduce_mul": (lambda x: ht.reduce_mul_op(x, [0, 2], [True, False]),
                   lambda x: x.prod(2).prod(0, True), [CUBE]),
    "reduce_mul with zeros": (lambda x: ht.reduce_mul_op(x, 1) + 1,
                              lambda x: math.prod(x.unbind(1)) + 1, [ZEROS]),
    "reduce_mul of all": (lambda x: ht.reduce_mul_op(x, None), lambda x: x.prod()[None], [P + 0.5]),
    "reduce_min": (lambda x: ht.reduce_min_op(x, [0, 2]), lambda x: x.amin((0, 2)), [CUBE.round()]),
    "reduce_norm1": (lambda x: ht.reduce_norm1_op(x, [1]), lambda x: x.norm(1, 1), [A]),
    "reduce_norm2": (lambda x: ht.reduce_norm2_op(x, [1]), lambda x: x.norm(2, 1), [ZEROS[:3]]),
    "norm": (lambda x: ht.norm_op(x, 0, 3), lambda x: x.norm(3, 0, True), [A]),
    "norm infinite": (lambda x: ht.norm_op(x, 0, math.inf), lambda x: x.abs().amax(0, True), [A]),
    "reducesumaxiszero": (ht.reducesumaxiszero_op, lambda x: x.sum(0), [A]),
    "conv2d_reducesum": (ht.conv2d_reducesum_op, lambda x: x.sum((0, 2, 3)), [CUBE[..., None]]),
    "max": (ht.max_op, torch.maximum, [A.round(), B[0].round()]),
    "min": (ht.min_op, torch.minimum, [A.round(), B[0].round()]),
    "max along": (lambda x: ht.max_op(x, dim=1, keepdim=True), lambda x: x.max(1, True)[0], [A]),
    "min along": (ht.min_op, lambda x: x.min(0)[0], [A]),
    "broadcast_shape": (lambda x: ht.broadcast_shape_op(x, (2, 4, 3, 5), [0, 2]),
                        lambda x: x[:, None].expand(2, 4, 3, 5), [A]),
    "broadcast_shape aligned": (lambda x: ht.broadcast_shape_op(x, (2, 4, 3)),
                                lambda x: x.expand(2, 4, 3), [A[:, :1]]),
    "split": (lambda x: ht.split_op(x, [0, -1], [1, 1], [3, 2]), lambda x: x[1:2, :, 2:], [CUBE]),
    "tile": (lambda x: ht.tile_op(x, [2]), lambda x: x.tile(2), [A]),
    "repeat": (lambda x: ht.repeat_op(x, (2, 3, 1)), lambda x: x.repeat(2, 3, 1), [A]),
    "roll": (lambda x: ht.roll_op(x, [-7, 1], [0, -1]), lambda x: x.roll((-7, 1), (0, 1)), [A]),
    "roll flat": (lambda x: ht.roll_op(x, 3), lambda x: x.roll(3), [A]),
    "reshape_to": (lambda a, b: ht.reshape_to_op(a, b) * b, lambda a, b: a.reshape(5, 4) * b,
                   [A, B.T]),
    "addmm": (lambda *xs: ht.addmm_op(*xs, 0.5, -2),
              lambda *xs: torch.addmm(*xs, alpha=0.5, beta=-2), [A[0, :4], A, B.T]),
    "baddbmm": (lambda *xs: ht.baddbmm_op(*xs, 3), lambda *xs: torch.baddbmm(*xs, alpha=3),
                [A[:, :4], CUBE, CUBE.swapaxes(1, 2)]),
    "arange": (lambda x: x * ht.arange_op(1, -1.5, -0.5), lambda x: x * torch.arange(1, -1.5, -0.5),
               [A]),
    "full": (lambda x: x * ht.full_op((2, 1, 1), 3), lambda x: x * torch.full((2, 1, 1), 3), [A]),
    "full_like": (lambda x: x * ht.full_like_op(x, 0.1), lambda x: x * 0.1, [A]),
    "binarycrossentropy": (ht.binarycrossentropy_op,
                           lambda a, b: -b * (a + 1e-12).log() - (1 - b) * (1 - a + 1e-12).log(),
                           [P, Q]),
    "crossentropy": (ht.crossentropy_op, lambda y, y_: -(y_ * y.log()).sum(-1), [P, Q * MASK]),
    "crossentropy_sparse": (lambda y: ht.crossentropy_sparse_op(y, fixed(LABELS[:, None]), 2),
                            lambda y: F.nll_loss(y.log(), t(LABELS), None, None, 2, None, "none"),
                            [P]),
    "nll_loss": (lambda x: ht.nll_loss_op(x, fixed(LABELS), 5),
                 lambda x: F.nll_loss(x, t(LABELS))[None], [A]),
}
# fmt: on
each_row = pytest.mark.parametrize(("ours", "theirs", "arrays"), ROWS.values(), ids=ROWS)


def test_every_spelling_has_a_row():
    names = {
        name for name in ht.__all__ if inspect.getmodule(getattr(ht, name)) is ht.interop.hetu.ops
    }
    assert names - {f"{name.split()[0]}_op" for name in ROWS} == {"rand_op"}
    (values,), _ = run([ht.rand_op((50, 2))], seed=0, backends=["numpy"])
    assert values.shape == (50, 2) and 0 <= values.min() < 0.1 < 0.9 < values.max() < 1


@each_row
def test_two_derivatives(ours, theirs, arrays):
    assert_agrees(ours, theirs, arrays, backends=["numpy"])


@pytest.mark.slow
@each_row
def test_two_derivatives_in_generated_kernels(ours, theirs, arrays):
    executor = assert_agrees(ours, theirs, arrays, np.float32, 2e-5)
    slow = {step.op_type for step in executor.plan().steps if step.backend == "numpy"}
    assert slow <= {"ConstantOp"}


@each_row
def test_export(ours, theirs, arrays, tmp_path):
    ort = pytest.importorskip("onnxruntime")
    inputs, feeds = slots(*map(np.float32, arrays))
    node = ours(*inputs)
    (value,), executor = run([node], feeds, backends=["numpy"])
    ht.onnx.hetu2onnx.export(executor, inputs, [node], tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    (got,) = session.run(None, {slot.name: array for slot, array in feeds.items()})
    assert error(got, value) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.integers(1, 6, rng.integers(1, 5)))
    axis, shift = int(rng.integers(-x.ndim, x.ndim)), int(rng.integers(-9, 9))
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
    reps, size = rng.integers(1, 4, rng.integers(1, 4)).tolist(), x.shape[axis]
    parts = int(rng.integers(1, size + 1))
    index, ends = int(rng.integers(parts)), [size // parts * i for i in range(1, parts)]
    pairs = [
        (lambda x: ht.tile_op(x, reps), lambda x: x.tile(reps)),
        (lambda x: ht.roll_op(x, shift, axes), lambda x: x.roll([shift] * len(axes), axes)),
        (
            lambda x: ht.split_op(x, [axis], [index], [parts]),
            lambda x: x.tensor_split(ends, axis)[index],
        ),
        (lambda x: ht.reduce_mul_op(x, axis, True), lambda x: x.prod(axis, True)),
        (lambda x: ht.reduce_min_op(x, axes, True), lambda x: x.amin(axes, True)),
        (lambda x: ht.norm_op(x, axes, 2.5), lambda x: x.norm(2.5, axes, True)),
    ]
    for ours, theirs in pairs:
        assert_agrees(ours, theirs, [x], backends=["numpy"])


def test_an_exported_split_roll_and_tile_follow_the_batch(tmp_path):
    ort = pytest.importorskip("onnxruntime")
    x = ht.placeholder_op("x", shape=(None, 2))
    y = ht.tile_op(ht.roll_op(ht.split_op(x, [0], [1], [2]), -5, 0), (2, 1))
    ht.onnx.export(ht.Executor([y]), [x], [y], tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    for rows in 5, 16:
        data = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        expected = np.tile(np.roll(data[rows // 2 :], -5, 0), (2, 1))
        np.testing.assert_array_equal(session.run(None, {"x": data})[0], expected)


def test_every_condition_of_bool_op():
    (x,), feeds = slots(np.float32([-1, 0.5, 2]))
    against_nodes = [ht.bool_op(x, ht.full_like_op(x, 0.5), cond=cond) for cond in range(5)]
    nodes = against_nodes + [ht.bool_op(x, val=0.5, cond=cond) for cond in range(5)]
    values, _ = run(nodes, feeds, backends=["numpy"])
    assert np.array(values).dtype == np.float32
    np.testing.assert_array_equal(
        values, [[0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]] * 2
    )


def test_special_values():
    (x, target), feeds = slots(np.float32([[0, 0], [0, 1]]), np.float32([[0, 0], [0, 1]]))
    norm, entropy = ht.norm_op(x * 1e30, 1, keepdims=False), ht.crossentropy_op(x, target)
    nodes = [norm, *ht.gradients(norm, [x]), entropy, *ht.gradients(entropy, [x])]
    nodes += [ht.mask_op(1 / x, target), ht.binarycrossentropy_op(x, 1 - target)]
    values, _ = run(nodes, feeds, backends=["numpy"])
    expected = [0, 1e30], [[0, 0], [0, 1e30]], 0, [[0, 0], [0, -1]], feeds[x], -math.log(1e-12)
    for got, want in zip(values, expected, strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


def test_ctx_holds_for_every_node_of_a_spelling():
    x = ht.placeholder_op("x")
    order = ht.graph.traversal.topo_sort([ht.norm_op(x, 0, 3, ctx=ht.gpu(1))])
    assert {node.ctx for node in order if node is not x} == {ht.gpu(1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ht.mask_op(x, MASK), "mask must be a node"),
        (lambda x: ht.bool_op(x, x, cond=5), "cond must be"),
        (lambda x: ht.split_op(x, [0], [2], [2]), "indices must be below"),
        (lambda x: ht.split_op(x, [0], [0], [5]), "too short for 5 parts"),
        (lambda x: ht.split_op(x, [0, 1], [0], [2]), "equally long"),
        (lambda x: ht.roll_op(x, 1, 2), "axis 2 is out of range"),
        (lambda x: ht.broadcast_shape_op(x, (4, 5, 2)), "must broadcast to"),
        (lambda x: ht.broadcast_shape_op(x, (4, 5, 2), [3]), "add_axes must be"),
        (lambda x: ht.norm_op(x, 0, 0), "p must be above 0"),
        (lambda x: ht.arange_op(0, 1, 0), "a step other than 0"),
        (lambda x: ht.crossentropy_op(x, x.T), r"target must have shape \(4, 5\)"),
        (lambda x: ht.nll_loss_op(x, fixed(LABELS), 6), r"target must have shape \(4, 5\)"),
    ],
)
def test_bad_arguments_point_at_the_users_line(make, message):
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*test_hetu_ops.py"):
        make(ht.placeholder_op("x", shape=(4, 5)))
