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
