"""The sorting primitive, against Python's own stable sort, and as ONNX Runtime runs its export."""

import numpy as np
import pytest
from support import run

import hetu_bn as ht
from hetu_bn.ops.math.sorting import ArgsortOp

FLOATS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2]
POOLS = {
    "float16": FLOATS,
    "float32": FLOATS,
    "float64": [*FLOATS, 1.5 + 2**-50],
    "int64": [-(2**63), 2**63 - 1, 2**63 - 2, 2**53, 2**53 + 1, 0],
    "uint8": [0, 1, 255],
    "bool": [False, True],
}


def problem(dtype, axis, descending):
    values = np.random.default_rng(0).choice(np.array(POOLS[dtype], dtype), (40, 3, 33)).T

    def order(line):
        keys = [(True, 0) if x != x else (False, x) for x in line.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)

    x = ht.placeholder_op("x", dtype=dtype, shape=(None, 3, None))
    node = ArgsortOp(x, axis=axis, descending=descending)
    return x, node, values, np.apply_along_axis(order, axis, values)


@pytest.mark.parametrize("dtype", POOLS)
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("descending", [False, True])
def test_ties_keep_their_order_and_nan_is_largest(dtype, axis, descending):
    x, node, values, expected = problem(dtype, axis, descending)
    np.testing.assert_array_equal(run([node], {x: values})[0][0], expected, strict=True)


@pytest.mark.parametrize("dtype", POOLS)
@pytest.mark.parametrize(("axis", "descending"), [(0, False), (-1, True)])
def test_its_export_does_the_same(dtype, axis, descending, tmp_path):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    x, node, values, expected = problem(dtype, axis, descending)
    ht.onnx.export(ht.Executor([node]), [x], [node], tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_array_equal(session.run(None, {"x": values})[0], expected, strict=True)
