"""Exported integer ops stay exact, and the inverse functions keep their values."""

import numpy as np
import pytest
from integer_cases import ELEMENTWISE, POWERS, values

import hetu_bn as ht
from hetu_bn.kernels.ir import INVERSES

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")


def exported(builds, a, b, path):
    inputs = [ht.placeholder_op(name, dtype=a.dtype, shape=a.shape) for name in "ab"]
    nodes = [build(*inputs) for build in builds]
    ht.onnx.export(ht.Executor(nodes, backends=["numpy"]), inputs, nodes, path)
    return onnxruntime.InferenceSession(path).run(None, {"a": a, "b": b})


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_integers(dtype, tmp_path):
    a, b, cases = values(dtype, 8), values(dtype, 9), ELEMENTWISE | POWERS
    got = exported([ours for ours, _ in cases.values()], a, b, tmp_path / "m.onnx")
    for value, (name, (_, numpys)) in zip(got, cases.items(), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(value, numpys(a, b), name, strict=True)


def test_floats(tmp_path):
    sizes = np.float32([0, 1e-20, 0.1, 0.5, 1, 3, 1e20, np.inf])
    a, b = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    pairs = [
        (ht.atan2_op, np.arctan2),
        (ht.Op.__mod__, np.mod),
        (ht.Op.__floordiv__, np.floor_divide),
    ]
    for name in sorted(set(INVERSES) - {"atan2"}):
        ours, numpys = getattr(ht, f"{name}_op"), getattr(np, f"arc{name[1:]}")
        pairs.append((lambda a, b, f=ours: f(a), lambda a, b, f=numpys: f(a)))
    got = exported([ours for ours, _ in pairs], a, b, tmp_path / "m.onnx")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, [numpys(a, b) for _, numpys in pairs], 1e-6, 1e-37)
