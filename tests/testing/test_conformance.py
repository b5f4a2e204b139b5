"""What `check_backend` reports, and the table as pytest cases."""

import functools
import re

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.testing import check_backend, conformance, conformance_tests


def right(node, inputs, outputs):
    return lambda inputs, outputs: node.evaluate_all(outputs, inputs)


def declining(node, inputs, outputs):
    raise ht.extend.Declined("not today")


def failure(*arguments, **keywords):
    with pytest.raises(AssertionError) as caught:
        check_backend(*arguments, **keywords)
    return str(caught.value)


@pytest.fixture
def short_table(monkeypatch):
    cases = {name: conformance.CASES[name] for name in ("relu", "tanh", "batch_norm")}
    monkeypatch.setattr(conformance, "CASES", cases)
    monkeypatch.setattr(conformance, "SCENARIOS", {})


def test_a_failure_shrinks_to_the_choices_that_matter_and_prints_a_call_that_repeats_it():
    def conv(node, inputs, outputs):
        kept = 2 if node.groups > 1 else 3  # it drops the bias of a grouped convolution
        bare = node.variant(roles=node.roles[:kept])
        return lambda inputs, outputs: bare.evaluate_all(outputs, inputs[:kept])

    ht.extend.register_backend("mine", {"Conv2dOp": conv})
    message = failure("mine", cases=["conv"])
    call = re.search("repeat with (.*)", message)[1]
    assert call.endswith("('mine', cases=['conv'], draw={'groups': 2, 'bias': True})")
    assert (
        "in conv_op(x=float32[2, 6, 7, 6], weight=float32[8, 3, 3, 3], bias=float32[8]" in message
    )
    with pytest.raises(AssertionError) as again:
        eval(call)
    assert re.sub(r"Op_\d+", "", str(again.value)) == re.sub(r"Op_\d+", "", message)
    assert check_backend("mine", cases=["conv"], draw={"groups": 2}) == ["conv"]


def test_a_size_shrinks_to_the_least_that_fails():
    def relu(inputs, outputs):
        outputs[0][...] = np.maximum(inputs[0], 0) * (inputs[0].shape[-1:] < (60,))

    ht.extend.register_backend("mine", {"ReluOp": lambda *_: relu})
    assert re.search(r"draw=\{('rank': 1, )?'axis \d': 64\}", failure("mine", cases=["relu"]))


def test_what_raises_comes_with_its_own_traceback_and_hides_no_other_result():
    def launch(inputs, outputs):
        raise RuntimeError("launch failed")

    def sigmoid(node, inputs, outputs):
        assert not inputs, "a bug in the rule"

    def sine(inputs, outputs):
        outputs[0][...] = np.sin(inputs[0])

    rules = {"ReluOp": lambda *_: launch, "SigmoidOp": sigmoid, "TanhOp": lambda *_: sine}
    ht.extend.register_backend("mine", {**rules, "ExpOp": right})
    message = failure("mine", cases=["relu", "sigmoid", "tanh", "exp"])
    frame = r'Traceback .*\n +File ".*test_conformance.py", line \d+, in '
    assert message.startswith("3 of 4 cases fail\n") and "\ncase tanh: TanhOp" in message
    assert re.search(f"case relu: {frame}launch\n.*\n +RuntimeError: launch failed", message)
    assert re.search(f"case sigmoid: {frame}sigmoid\n.*a bug in the rule", message)


@pytest.mark.parametrize(
    ("side", "offset", "text"),
    [
        (1, 0, "wrote up to 4 bytes past the end of its output 0"),
        (1, -1, "wrote up to 4 bytes before the start of its output 0"),
        (0, 2, "wrote up to 12 bytes past the end of its input node"),
        (0, None, "wrote into its input node"),
    ],
)
def test_a_write_outside_the_outputs_is_named(side, offset, text):
    def kernel(*arrays):
        arrays[1][0][...] = np.maximum(arrays[0][0], 0)
        array = arrays[side][0]
        at = 0 if offset is None else offset + array.size * (offset >= 0)
        pointer = np.ctypeslib.ctypes.c_float.from_address(array.ctypes.data + 4 * at)
        pointer.value = 0.7

    ht.extend.register_backend("mine", {"ReluOp": lambda *_: kernel})
    assert text in failure("mine", cases=["relu"], draw={})
    x = ht.placeholder_op("node")
    with pytest.raises(AssertionError, match=text):
        ht.testing.compare_backends(ht.relu_op(x), {x: [1, -2]}, backends=["mine"])


def test_each_element_is_judged_by_its_own_scale():
    def conv(node, inputs, outputs):
        def kernel(inputs, outputs):
            node.evaluate_all(outputs, inputs)
            outputs[0] += error * np.abs(outputs[0]).max()

        return kernel

    ht.extend.register_backend("mine", {"Conv2dOp": conv})
    x, rng = ht.placeholder_op("x"), np.random.default_rng(0)
    y, image = ht.conv_op(x, ht.init.he_normal((2, 3, 3))), rng.normal(size=(1, 3, 20))
    error, check = 1e-6, functools.partial(ht.testing.compare_backends, y, backends=["mine"])
    check({x: image})
    image[..., 0] = 1e4
    with pytest.raises(AssertionError, match="34 of 36 values differ"):
        check({x: image})
    check({x: image}, tolerance=1e-5)


def test_the_report_counts_what_ran_and_what_was_declined_and_why():
    def tanh(node, inputs, outputs):
        return (right if len(inputs[0].shape) == 2 else declining)(node, inputs, outputs)

    ht.extend.register_backend("mine", {"TanhOp": tanh})
    for rank, ran, declined in [(2, 1, {}), (3, 0, {"not today": 1})]:
        report = check_backend("mine", cases=["tanh"], draw={"rank": rank})
        assert report == ["tanh"] * ran
        assert (report.ops["TanhOp"].ran, report.ops["TanhOp"].declined) == (ran, declined)
    assert re.search(r"\nTanhOp +0 +1  not today \(1\)\nno rule for MulOp", str(report))


def test_a_rule_that_never_runs_is_a_failure(short_table):
    class Own(ht.Op):
        pass

    rules = {"BatchNormOp": right, "BatchNormGradientOp": declining, Own: declining}
    ht.extend.register_backend("mine", rules, fused=declining)
    lines = failure("mine").splitlines()
    assert re.fullmatch(r"the rule for BatchNormGradientOp never ran: not today \(\d+\)", lines[0])
    assert lines[1:] == ["the rule for fused steps never ran"]
    ht.extend.register_backend("mine", {"BatchNormOp": right, Own: declining})
    assert check_backend("mine", effort=0) == ["batch_norm"]
    ht.extend.register_backend("idle", {})
    assert failure("idle", effort=0).startswith("no case ran on idle")


def test_as_pytest_cases(short_table):
    def outcomes(test, selected):
        found = {}
        for row in test.pytestmark[0].args[1]:
            if row.values[0] in selected:
                try:
                    test(*row.values)
                    found[" ".join(row.values).strip()] = "passed"
                except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
                    found[" ".join(row.values).strip()] = type(outcome).__name__.lower()
        return found

    def only_half(node, inputs, outputs):
        return (right if inputs[0].dtype == np.float16 else declining)(node, inputs, outputs)

    rules = {"TanhOp": only_half, "ReluOp": lambda *_: lambda inputs, outputs: None}
    ht.extend.register_backend("mine", rules)
    tests = functools.partial(conformance_tests, "mine", effort=0)
    assert outcomes(tests(dtypes=["float32", "float16"]), ["relu", "tanh"]) == {
        "relu float32": "failed",
        "tanh float32": "skipped",
        "relu float16": "failed",
        "tanh float16": "passed",
    }
    ht.extend.register_backend("mine", {"TanhOp": only_half})
    for dtypes, outcome in [(["float32"], "failed"), (["float32", "float16"], "passed")]:
        assert outcomes(tests(dtypes=dtypes), ["every_rule_ran"]) == {"every_rule_ran": outcome}


def test_the_draws_follow_from_the_seed():
    def shapes(seed):
        seen = []
        rule = {
            "MatMulOp": lambda node, *specs: seen.append(specs[0][0].shape) or right(node, *specs)
        }
        ht.extend.register_backend("mine", rule)
        check_backend("mine", cases=["matmul"], seed=seed, effort=0.2)
        return seen

    assert shapes(1) == shapes(1) != shapes(2)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"cases": ["tahn"]}, "case_names"),
        ({"cases": ["tanh"], "draw": {"rnak": 3}}, "rnak"),
        ({"cases": ["tanh"], "draw": {"rank": 9}}, "rank"),
        ({"draw": {}}, "one case"),
        ({"effort": -1}, "effort"),
        ({"dtype": np.int32}, "floating-point"),
    ],
)
def test_bad_arguments_are_refused(arguments, text):
    with pytest.raises(ht.GraphError, match=text):
        check_backend("numpy", **arguments)
