"""Flatten and the pooling layers against PyTorch's, and what a layer prints."""

import copy
import pickle

import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import run

import hetu_bn as ht
from hetu_bn import layers

IMAGES = np.random.default_rng(0).normal(size=(2, 3, 7, 6))
CASES = [
    ("Flatten", ()),
    ("Flatten", (0, 1)),
    ("Flatten", (-3, -2)),
    ("MaxPool2d", (2,)),
    ("AvgPool2d", ((3, 2),)),
    ("AdaptiveAvgPool2d", (1,)),
    ("AdaptiveAvgPool2d", ((3, None),)),
]


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_it_agrees_with_pytorchs_layer(name, arguments):
    theirs = getattr(pytest.importorskip("torch").nn, name)(*arguments)
    assert_agrees(getattr(layers, name)(*arguments), theirs, [IMAGES], backends=["numpy"])


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_it_exports_with_a_free_batch(name, arguments, tmp_path):
    ort = pytest.importorskip("onnxruntime")
    x, images = ht.placeholder_op("x"), IMAGES.astype(np.float32)
    y = getattr(layers, name)(*arguments)(x)
    _, executor = run([y], {x: images[:1]}, backends=["numpy"])
    ht.onnx.hetu2onnx.export(executor, [x], [y], tmp_path / "model.onnx")
    (got,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"x": images})
    np.testing.assert_allclose(got, executor.run(feed_dict={x: images})[0].asnumpy(), atol=1e-6)


def test_bad_sizes_and_axes():
    with pytest.raises(ht.GraphError, match="output_size must be an integer or a pair"):
        layers.AdaptiveAvgPool2d((1, 2, 3))
    with pytest.raises(ht.GraphError, match="output_size must be 1 or more"):
        layers.AdaptiveAvgPool2d(0)
    with pytest.raises(ht.ShapeError, match="axis 2 comes after axis 1"):
        layers.Flatten(2, 1)(ht.placeholder_op("x", shape=(2, 3, 4)))
    with pytest.raises(ht.ShapeError, match=r"rank 4, got shape \(2, 3, 4\)"):
        layers.AdaptiveAvgPool2d(1)(ht.placeholder_op("x", shape=(2, 3, 4)))


def test_a_model_prints_as_a_tree_of_its_settings():
    model = layers.Sequence(
        layers.Conv2d(3, 8, 3, 1, 1, ht.init.GenNormal(), activation=ht.tanh_op),
        layers.Sequence(layers.BatchNorm(8, eps=1e-3, name="bn"), layers.MaxPool2d(2)),
        layers.ConcatenateLayers((layers.Relu() for _ in range(2)), axis=1),
        layers.Linear(out_features=2, in_features=16, bias=False),
    )
    assert repr(model).splitlines() == [
        "Sequence(",
        "    Conv2d(3, 8, kernel_size=3, padding=1, activation=tanh_op),",
        "    Sequence(",
        "        BatchNorm(8, name='bn', eps=0.001),",
        "        MaxPool2d(2),",
        "    ),",
        "    ConcatenateLayers(",
        "        Relu(),",
        "        Relu(),",
        "        axis=1,",
        "    ),",
        "    Linear(16, 2, bias=False),",
        ")",
    ]
    assert repr(copy.deepcopy(model)) == repr(pickle.loads(pickle.dumps(model))) == repr(model)
