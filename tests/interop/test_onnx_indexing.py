"""Indexing, gathering, resizing and border padding: exported, and run by ONNX Runtime."""

import numpy as np
import pytest
from support import error, run

import hetu_bn as ht

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
onnxruntime = pytest.importorskip("onnxruntime")

import indexing_cases as cases  # noqa: E402

each_size = pytest.mark.parametrize("free", [False, True], ids=["known_size", "free_size"])


def exported(build, arrays, free, path):
    """What ONNX Runtime gives, and what we do."""
    feeds = {}
    for i, array in enumerate(arrays):
        shape = [None if free else size for size in array.shape]
        feeds[ht.placeholder_op(f"in{i}", dtype=array.dtype, shape=shape)] = array
    y = build(*feeds)
    (ours,), executor = run([y], feeds, backends=["numpy"])
    ht.onnx.export(executor, list(feeds), [y], path)
    onnx.checker.check_model(path, full_check=True)
    (got,) = onnxruntime.InferenceSession(path).run(None, {x.name: a for x, a in feeds.items()})
    return got, ours


@each_size
@pytest.mark.parametrize("kind", cases.KINDS)
def test_export(kind, free, tmp_path):
    for seed in range(60):
        problem = kind(seed)
        x = np.random.default_rng(seed).standard_normal(problem.shape, np.float32)
        got, _ = exported(problem.ours, [x, *problem.indices], free, tmp_path / "model.onnx")
        assert error(got, problem.theirs(torch.tensor(np.float64(x)))) < 1e-5, problem.settings


@each_size
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.29, 0.7, 1.05, 1.1, 3, 41, None])
def test_resizing_rounds_as_we_do(mode, factor, free, tmp_path):
    def build(x, like):
        return ht.interpolate_op(x, None if factor else like, factor, mode)

    x = np.random.default_rng(0).standard_normal((1, 2, 100, 14), np.float32)
    got, ours = exported(build, [x, np.ones((1, 1, 82, 46))], free, tmp_path / "model.onnx")
    assert error(got, ours) < 5e-5  # the runtime's coordinates are float32
