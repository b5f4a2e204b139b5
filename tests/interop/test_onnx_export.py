"""Exported models, checked by the onnx package and run in ONNX Runtime."""

import os

import numpy as np
import pytest
from known_answers import CASES
from resnet18 import random_weights, resnet18
from support import error, run, slots

import hetu_bn as ht

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def in_runtime(path, *arrays):
    onnx.checker.check_model(path, full_check=True)
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_runtime_agrees(path, executor, feeds, tolerance=1e-5, **options):
    ours = executor.run(feed_dict=feeds, convert_to_numpy_ret_vals=True, inference=True, **options)
    for got, expected in zip(in_runtime(path, *feeds.values()), ours, strict=True):
        assert got.dtype == expected.dtype
        assert error(got, expected) < tolerance


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_is_exported_or_refused(case, path):
    inputs, feeds = slots(*case.arrays(np.float32))
    node = case.build(*inputs)
    _, executor = run([node], feeds)
    if node.op_type.startswith(("SoftmaxCross", "BinaryCross")) or "_saved_" in case.name:
        with pytest.raises(ht.OnnxError, match=f"{node.op_type}|save_var"):
            ht.onnx.export(executor, inputs, [node], path)
    else:
        ht.onnx.export(executor, inputs, [node], path)
        assert_runtime_agrees(path, executor, feeds)


def test_a_trained_resnet_runs_at_any_batch_size(path):
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    logits = resnet18(x, random_weights(widths=(4, 8, 8, 16), classes=5))
    loss = ht.softmaxcrossentropy_sparse_op(ht.dropout_op(logits, 0.9), labels)
    outputs = [logits, ht.softmax_op(ht.dropout_op(logits, 0.5))]
    step = ht.optim.SGDOptimizer(0.01).minimize(loss)
    executor = ht.Executor({"train": [step], "default": outputs})
    executor.run("train", feed_dict={x: normal(4, 3, 32, 32), labels: np.arange(4)})
    before = executor.state_dict()
    ht.onnx.export(executor, [x], outputs, str(path))
    for batch in (1, 7):
        assert_runtime_agrees(path, executor, {x: normal(batch, 3, 32, 32)})
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    np.testing.assert_equal(stored, before)


@pytest.mark.parametrize(
    ("shape", "parameter", "options"),
    [
        ((6, 3), (3,), {}),
        ((6, 3, 5), (1, 3, 1), {"momentum": None}),
        ((6, 3, 4, 5), None, {"eps": 0.1}),
        ((6, 4, 5, 3), (3,), {"data_format": "NHWC"}),
        ((6, 2, 4, 5, 3), (3,), {"data_format": "NDHWC", "inplace": True}),
        ((6, 3, 4, 5), (3,), {"training": True}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_batch_norm(shape, parameter, options, dtype, tolerance, path):
    (x,), feeds = slots((3 + 2 * normal(*shape)).astype(dtype))
    scale, bias = (parameter and ht.Variable("p", normal(*parameter)) for _ in range(2))
    y = ht.batch_normalization_op(x, scale, bias, **options)
    _, executor = run([y], feeds, inference=False)
    ht.onnx.export(executor, x, y, path)
    assert_runtime_agrees(path, executor, {x: feeds[x][:4]}, tolerance)


def test_momentum_is_written_as_the_weight_of_the_old_value(path):
    x = ht.placeholder_op("x", shape=(None, 3))
    y = ht.batch_normalization_op(x, None, None, momentum=0.25, mask=ht.placeholder_op("mask"))
    ht.onnx.export(ht.Executor([y]), [x], [y], path)
    (node,) = (n for n in onnx.load(path).graph.node if n.op_type == "BatchNormalization")
    assert onnx.helper.get_node_attr_value(node, "momentum") == 0.75


def test_a_broadcast_bias_follows_the_batch(path):
    x = ht.dataloader_op([ht.Dataloader(normal(8, 3), 1)])
    y = x + ht.broadcastto_op(ht.Variable("bias", normal(1, 3)), x)
    outputs = [y, ht.broadcastto_op(ht.Variable("bias", normal(1, 3)), x), ht.oneslike_op(x)]
    executor = ht.Executor(outputs)
    ht.onnx.export(executor, [x], outputs, path)
    assert_runtime_agrees(path, executor, {x: normal(5, 3)})


def test_repeated_names_mixed_types_and_outputs_that_compute_nothing(path):
    a, b = ht.placeholder_op("x", shape=(2, 3)), ht.placeholder_op("x", dtype="i4", shape=(3,))
    weight = ht.Variable("x", normal(3), dtype=np.float64)
    y = a * b + weight
    executor = ht.Executor([y, y, a, weight])
    ht.onnx.export(executor, [a, b], [y, y, a, weight], path)
    assert_runtime_agrees(path, executor, {a: normal(2, 3), b: np.arange(3, dtype="i4")})
    assert in_runtime(path, normal(9, 3), np.arange(3, dtype="i4"))[0].shape == (9, 3)


def test_an_inner_node_can_be_the_input(path):
    features = ht.relu_op(ht.placeholder_op("x", shape=(None, 3)))
    ht.onnx.export(ht.Executor([features * 2]), [features], [features * 2], path)
    assert in_runtime(path, np.float32([[-1, 0, 1]]))[0].tolist() == [[-2, 0, 2]]


def test_without_a_shape_the_rank_comes_from_the_graph_or_is_asked_for(path):
    x = ht.placeholder_op("x")
    y = ht.conv2d_op(x, ht.Variable("w", normal(2, 3, 3, 3)))
    executor = ht.Executor([y])
    ht.onnx.export(executor, [x], [y], path)
    assert_runtime_agrees(path, executor, {x: normal(2, 3, 5, 6)})
    with pytest.raises(ht.OnnxError, match="shape=, or run the executor once"):
        ht.onnx.export(ht.Executor([x + 1]), [x], [x + 1], path)


def test_unsupported_ops_are_named_in_one_error(path):
    class Mine(ht.Op):
        def __init__(self, x):
            super().__init__(Mine, [x])

    x = ht.placeholder_op("x", shape=(None, 3))
    y = ht.batch_normalization_op(x, None, None, training=True, mask=x)
    y = ht.softmaxcrossentropy_op(Mine(y), x)
    with pytest.raises(ht.OnnxError, match="(?s)with a mask.*Mine.*SoftmaxCrossEntropyOp"):
        ht.onnx.export(ht.Executor([y]), [x], [y], path)
    assert not path.exists()


def test_bad_arguments(path):
    x, other = ht.placeholder_op("x", shape=(None, 3)), ht.placeholder_op("other")
    executor = ht.Executor([x])
    for arguments, message in [
        ((executor, [x], [x + other], path), "'other'.*among the inputs"),
        ((executor, [x], [x + ht.init.ones((3,), name="w")], path), "'w'.*no variable of this"),
        ((executor, [x, x], [x], path), "distinct"),
        ((executor, [x], [], path), "one node or more"),
        ((executor, ["x"], [x], path), "inputs must hold nodes"),
        ((executor, [x], [x], None), "path must be"),
        ((None, [x], [x], path), "executor must be"),
    ]:
        with pytest.raises(ht.HetuError, match=message):
            ht.onnx.export(*arguments)


def test_a_failed_write_leaves_the_previous_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    x = ht.placeholder_op("x", shape=(None, 3))
    path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ht.onnx.export(ht.Executor([x]), [x], [x], path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"previous"]
