"""The onnx package's own cases for every op that we load. docs/onnx.md lists those not passed."""

import fnmatch
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import run

import hetu_bn as ht

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

from onnx.backend.test.loader import load_model_tests  # noqa: E402

from hetu_bn.onnx.importer import RULES  # noqa: E402

pytestmark = pytest.mark.skipif(
    not onnx.__version__.startswith("1.24."), reason="the list of cases is that of onnx 1.24"
)
PAGE = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
NOT_PASSED = re.findall(r"`(test_[^`]+)`", PAGE)
LAYERS = {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MaxPool"}
# The cases feed these inputs, which we need as constants, as exporters write them.
CONSTANT_INPUTS = {
    **dict.fromkeys([op_type for op_type in RULES if op_type.startswith("Reduce")], [1]),
    **dict.fromkeys(["CumSum", "Dropout", "Expand", "Reshape", "Split", "Squeeze", "Tile"], [1]),
    **dict.fromkeys(["TopK", "Unsqueeze", "Upsample"], [1]),
    "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    return [
        case
        for case in everything
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in RULES
        and "_expanded" not in case.name
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), ((inputs, outputs),) = model.graph.node, case.data_sets
    given = {info.name: as_array(x) for info, x in zip(model.graph.input, inputs, strict=True)}
    for index, name in enumerate(node.input):
        # These expect NumPy's own random numbers. With their ratio fed, they are refused.
        is_random = index == 1 and "training_dropout" in case.name and given[name] > 0
        if name and index in CONSTANT_INPUTS.get(node.op_type, []) and not is_random:
            model.graph.initializer.append(onnx.numpy_helper.from_array(given[name], name))
    loaded = ht.onnx.load(model)
    # Hundreds of kernels would take minutes to compile, and other tests compare them with NumPy.
    backends = None if node.op_type in LAYERS else ["numpy"]
    feeds = {slot: given[slot.name] for slot in loaded.inputs}
    results, _ = run(loaded.outputs, feeds, backends=backends)
    for got, expected in zip(results, map(as_array, outputs), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(np.float64(got), np.float64(expected), case.rtol, case.atol)


@pytest.mark.parametrize("op_type", RULES)
def test_exactly_the_listed_cases_are_not_passed(op_type, cases):
    own = [case for case in cases if case.model.graph.node[0].op_type == op_type]
    failures = {}
    for case in own:
        try:
            check(case)
        except ht.OnnxError as error:  # a wrong answer is never excused
            failures[case.name] = error
    listed = {name for each in NOT_PASSED for name in fnmatch.filter([c.name for c in own], each)}
    assert own
    assert {name: error for name, error in failures.items() if name not in listed} == {}
    assert listed == set(failures)
    assert not (failures and op_type in ("BatchNormalization", "Conv", "Gemm"))


def test_the_page_names_every_op_and_no_case_that_is_gone(cases):
    names = [case.name for case in cases]
    assert [op_type for op_type in RULES if f"`{op_type}`" not in PAGE] == []
    assert [pattern for pattern in NOT_PASSED if not fnmatch.filter(names, pattern)] == []
    failing = {name for pattern in NOT_PASSED for name in fnmatch.filter(names, pattern)}
    assert f"{len(names) - len(failing)} of the {len(names)} cases" in PAGE
