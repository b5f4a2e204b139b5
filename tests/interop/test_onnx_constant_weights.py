"""Models that keep their weights in `Constant` nodes, as Paddle's exporter writes them."""

from pathlib import Path

import numpy as np
import pytest
from support import error, run

import hetu_bn as ht
from hetu_bn.ops.base.basic import ConstantOp

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

from onnx.reference import ReferenceEvaluator  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGES = np.random.default_rng(0).standard_normal((4, 3, 5, 5)).astype(np.float32)
SHAPES = dict(filter=(4, 3, 3, 3), shift=4, scale=4, bias=4, mean=4, var=4, matrix=(4, 2), offset=2)
TRAINED = SHAPES.keys() - {"mean", "var"}


def paddle_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 15]> model (float[N,3,5,5] x) => (float[N,2] y) {
            image_mean = Constant<value=float[3,1,1] {0.1, 0.2, 0.3}>() centred = Sub(x, image_mean)
            to = Constant<value_ints=[1, 4, 1, 1]>() shaped = Reshape(shift, to)
            a = Conv(centred, filter) b = Add(a, shaped)
            c = BatchNormalization(b, scale, bias, mean, var)
            d = Relu(c) e = GlobalAveragePool(d) f = Flatten(e)
            g = MatMul(f, matrix) y = Add(g, offset)
        }""")  # fmt: skip
    rng = np.random.default_rng(1)
    for name, shape in SHAPES.items():
        value = rng.uniform(0.1 if name == "var" else -0.5, 1, shape).astype(np.float32)
        tensor = onnx.numpy_helper.from_array(value)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
    return model


def trainer():
    """With a head of its own, so that release 0.1 had something to train."""
    loaded = ht.onnx.load(paddle_model())
    y = ht.matmul_op(loaded.outputs[0], ht.Variable("head", [[1.0], [2.0]]))
    step = ht.optim.AdamOptimizer(0.1).minimize(ht.reduce_mean_op(y * y, None))
    return loaded, ht.Executor({"train": [step], "default": [y]})


def test_they_train_and_batch_norm_is_folded():
    loaded = ht.onnx.load(paddle_model())
    (y,), executor = run(loaded.outputs, {loaded.inputs[0]: IMAGES})
    assert error(y, ReferenceEvaluator(paddle_model()).run(None, {"x": IMAGES})[0]) < 1e-5
    assert "BatchNormOp" not in [step.op_type for step in executor.plan().steps]
    assert {node.name for node in executor.param_nodes} == TRAINED


def test_batch_norm_is_folded_over_constants_too():
    x = ht.placeholder_op("x")
    weight, scale = (ConstantOp(value=np.ones(n, "f")) for n in ((2, 3, 1, 1), 2))
    y = ht.batch_normalization_op(ht.conv_op(x, weight), scale, scale, eps=3)
    (got,), executor = run([y], {x: IMAGES})
    assert error(got[:, 1], IMAGES.sum(1) / 2 + 1) < 1e-6
    assert "BatchNormOp" not in [step.op_type for step in executor.plan().steps]


def test_a_checkpoint_from_when_they_were_constants_loads():
    """Release 0.1 saved it after one step of `trainer()`."""
    loaded, executor = trainer()
    feeds, first = {loaded.inputs[0]: IMAGES}, executor.state_dict()
    executor.run("train", feed_dict=feeds)
    executor.load(FIXTURES, "constant_weights_v1.safetensors")
    saved = ht.checkpoint.read(FIXTURES / "constant_weights_v1.safetensors")
    assert {"head", "mean", "var"} <= saved.keys() and TRAINED.isdisjoint(saved)
    np.testing.assert_equal(executor.state_dict(), first | saved)
    executor.run("train", feed_dict=feeds)
    assert not np.array_equal(executor.state_dict()["filter"], first["filter"])
