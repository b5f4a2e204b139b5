"""Convolution and pooling in 1 to 3 axes: exported, run by ONNX Runtime, and loaded again."""

import numpy as np
import pytest
from support import error, run

import hetu_bn as ht

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
onnxruntime = pytest.importorskip("onnxruntime")

import window_cases as cases  # noqa: E402


@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("free", [False, True], ids=["known_size", "free_size"])
def test_export(kind, free, tmp_path):
    path = tmp_path / "model.onnx"
    for seed in range(45):
        problem = kind(seed)
        image, *parameters = arrays = cases.arrays_for(problem, np.float32)
        want = problem.theirs(*(torch.tensor(np.float64(array)) for array in arrays))
        spatial = [None if free else size for size in image.shape[2:]]
        x = ht.placeholder_op("x", shape=(None, image.shape[1], *spatial))
        y = problem.ours(x, *(ht.Variable(f"p{i}", p) for i, p in enumerate(parameters)))
        ht.onnx.export(ht.Executor([y]), [x], [y], path)
        onnx.checker.check_model(path, full_check=True)
        (got,) = onnxruntime.InferenceSession(path).run(None, {"x": image})
        assert error(got, want) < 1e-5, problem.settings
        if not free:
            model = ht.onnx.load(path)
            (again,), _ = run(model.outputs, {model.inputs[0]: image})
            assert error(again, want) < 1e-5, problem.settings


@pytest.mark.parametrize("pads", [(0, 0, 2, 0), (0, 3, 1, 0), (4, 1, 0, 5)])
@pytest.mark.parametrize("counted", [None, 0, 1], ids=["max", "mean", "mean_with_padding"])
def test_pooling_with_padding_as_wide_as_the_window_loads_and_exports(pads, counted, tmp_path):
    image = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    margins = [(0, 0), (0, 0), pads[::2], pads[1::2]]

    def windows(array, fill):
        padded = np.pad(array, margins, constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3))

    make, settings = onnx.helper, {"kernel_shape": (2, 2), "pads": pads}
    if counted is None:
        node, want = make.make_node("MaxPool", "x", "y", **settings), windows(image, -np.inf)
        want = want.max((4, 5))
    else:
        node = make.make_node("AveragePool", "x", "y", count_include_pad=counted, **settings)
        with np.errstate(invalid="ignore"):
            want = windows(image, 0).sum((4, 5)) / windows(image * 0 + 1, counted).sum((4, 5))
    x, y = (
        make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        for name, array in [("x", image), ("y", want)]
    )
    onnx.save(make.make_model(make.make_graph([node], "pool", [x], [y])), tmp_path / "in.onnx")
    model = ht.onnx.load(tmp_path / "in.onnx")
    (got,), executor = run(model.outputs, {model.inputs[0]: image})
    np.testing.assert_allclose(got, want, atol=1e-6)
    ht.onnx.export(executor, model.inputs, model.outputs, tmp_path / "out.onnx")
    (again,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": image})
    finite = np.isfinite(want)  # ONNX Runtime's maximum starts from the lowest finite number
    np.testing.assert_allclose(again[finite], want[finite], atol=1e-6)
