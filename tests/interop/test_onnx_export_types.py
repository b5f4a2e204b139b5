"""Exported ops in every element type: valid for ONNX's checker, and with the right values."""

import ml_dtypes
import numpy as np
import pytest
from known_answers import CASES
from support import run, slots

import hetu_bn as ht
from hetu_bn.core.dtypes import FLOATS
from hetu_bn.ops.math.arithmetic import AddOp

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
# ONNX Runtime lacks kernels for many types that the standard allows.
reference = pytest.importorskip("onnx.reference")

TYPES = [
    "float16",
    ml_dtypes.bfloat16,
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "uint64",
    "bool",
]
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-7}


def exported(build, arrays, path):
    """What the exported model gives for these inputs."""
    inputs = [
        ht.placeholder_op(f"in{i}", dtype=a.dtype, shape=a.shape) for i, a in enumerate(arrays)
    ]
    node = build(*inputs)
    ht.onnx.export(ht.Executor([node], backends=["numpy"]), inputs, [node], path)
    onnx.checker.check_model(path, full_check=True)
    feeds = {slot.name: array for slot, array in zip(inputs, arrays, strict=True)}
    (result,) = reference.ReferenceEvaluator(str(path)).run(None, feeds)
    assert result.dtype == node.dtype
    return result


def computed(build, arrays):
    inputs, feeds = slots(*arrays)
    return run([build(*inputs)], feeds, inference=True, backends=["numpy"])[0][0]


def typed(array, dtype):
    if dtype in FLOATS:
        return array.astype(dtype)
    if dtype.kind == "b":
        return array > 0.3
    whole = array if (array == array.round()).all() else np.ceil(20 * array)  # indices stay
    return (np.maximum(whole, -1 - whole) if dtype.kind == "u" else whole).astype(dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::hetu_bn.core.errors.BackendWarning")
@pytest.mark.parametrize("dtype", [np.dtype(name) for name in TYPES], ids=str)
def test_every_op_in_every_type(dtype, tmp_path):
    checked = 0
    for case in CASES:
        arrays = [typed(array, dtype) for array in case.arrays(np.float64)]
        # ONNX's reference evaluator can neither subtract nor resize truth values.
        if dtype.kind == "b" and case.name in ("minus", "resize_nearest"):
            continue
        try:
            got = exported(case.build, arrays, tmp_path / "model.onnx")
        except (ht.OnnxError, ht.GraphTypeError):
            continue
        if got.dtype in FLOATS and dtype not in FLOATS:
            arrays = [array.astype(got.dtype) for array in arrays]
        exact, tolerance = (
            np.float64(computed(case.build, arrays)),
            TOLERANCES.get(got.dtype.name, 0),
        )
        largest = abs(exact[np.isfinite(exact)]).max(initial=0)
        np.testing.assert_allclose(
            np.float64(got), exact, 0, tolerance * largest, err_msg=case.name
        )
        checked += 1
    assert checked > 0.75 * len(CASES)


def test_float16_does_not_round_the_numbers_of_an_op(tmp_path):
    x = np.float16([1e-3, 0, -0.25])
    got = exported(lambda x: x * 1e5, [x], tmp_path / "model.onnx")
    np.testing.assert_array_equal(got, np.float16(np.float32(x) * 1e5))


def test_a_type_that_nothing_can_stand_in_for_is_refused(tmp_path, monkeypatch):
    from hetu_bn.onnx.export_rules import RULES

    monkeypatch.setitem(RULES, AddOp, lambda w, node: w.emit("Round", w.operands(node)[0]))
    with pytest.raises(ht.OnnxError, match="Round does not take int64.*\n.*defined at"):
        exported(ht.add_op, [np.int64([1])] * 2, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
