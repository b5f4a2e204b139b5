"""The table's ranges must cover every argument and every op, and give a rule one spelling."""

import contextlib
import gc
import inspect
import random
import re
from pathlib import Path

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.testing.draws import Drawing, Signature, TooLarge
from hetu_bn.testing.problems import Problem
from hetu_bn.testing.ranges import CASES

CALLS = [each for each in gc.get_objects() if type(each) is Signature]


def problems(name, count):
    rng = random.Random(0)
    for _ in range(count):
        with contextlib.suppress(ht.GraphError, TooLarge):
            yield Problem(CASES[name], Drawing(np.dtype(np.float32), {}, 2**20, rng))


def test_every_op_function_and_optimizer_has_ranges():
    leaves = {"placeholder_op", "dataloader_op"}
    # `gradients` builds the nodes of batch norm's `_gradient_o...` functions.
    names = [n for n in ht.__all__ if n.endswith("_op") and "_gradient_o" not in n]
    wanted = {getattr(ht, name) for name in names if name not in leaves}
    optimizers = (getattr(ht.optim, name) for name in dir(ht.optim) if name.endswith("Optimizer"))
    wanted |= {*optimizers, ht.stop_gradient_op} - {ht.optim.Optimizer}
    missing = wanted - {call.function for call in CALLS}
    assert not missing, f"these need a case in hetu_bn/testing/ranges: {missing}"


def test_every_argument_has_a_range():
    assert len(CALLS) > 150
    for call in CALLS:
        arguments = inspect.signature(call.function).parameters.keys() - {"ctx", "name"}
        assert arguments == call.ranges.keys(), f"of {call.function.__name__}"


@pytest.mark.slow
def test_the_ops_accept_every_value_of_their_ranges():
    """A draw that the op refuses is skipped, so a wrong range would quietly test nothing."""
    unused = {}
    for name, case in CASES.items():
        usual = Problem(case, Drawing(np.dtype(np.float32), {}, 2**20)).draw
        settings = {k: r for k, r in usual.ranges.items() if not r.is_size and "type" not in k}
        for key, among in settings.items():
            for value in (v for v in among.values if not key.startswith("values")):
                for attempt in range(30):
                    rng = random.Random(attempt) if attempt else None
                    with contextlib.suppress(ht.GraphError, TooLarge):
                        Problem(case, Drawing(np.dtype(np.float32), {key: value}, 2**20, rng))
                        break
                else:
                    unused[name, key] = value
    assert not unused


def test_the_table_offers_the_ops_that_only_the_cpu_has():
    """The textbook device has a rule for each of the others, and fails if one never runs."""

    def rule(node, inputs, outputs):
        if inputs[0].dtype.itemsize == 2:  # so autocast is widened
            raise ht.extend.Declined("no half precision")
        return lambda inputs, outputs: node.evaluate_all(outputs, inputs)

    ops = ["RoundOp", "MergeRowsOp", "PutRowsOp", "CheckInvertibleOp", "Conv2dOp"]
    ht.extend.register_backend("mine", dict.fromkeys(ops, rule))
    cases = ["autocast", "update_rows", "batch_norm_in_place"]
    reports = [ht.testing.check_backend("mine", cases=[case], draw={}).ops for case in cases]
    assert {op for report in reports for op in report if report[op].ran} == set(ops)


def steps_of(nodes):
    plan = ht.Executor(nodes, backends=["numpy"], optimize=False).plan(feed_shapes={})
    return plan.steps


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool"])
def test_a_rule_sees_a_window_with_numbers_for_each_axis(name):
    seen = 0
    for problem in problems(name, 60):
        for step in steps_of(problem.nodes):
            if window := getattr(step.op, "window", None):
                settings = [window.padding, window.stride, window.dilation]
                settings += [
                    step.op.attributes.get(k, window.stride) for k in ("kernel", "output_padding")
                ]
                assert {(type(each), len(each)) for each in settings} == {
                    (tuple, len(step.outputs[0].shape) - 2)
                }
                seen += 1
    assert seen > 30


def test_equal_settings_reach_a_rule_in_one_spelling():
    x, w = (ht.placeholder_op("x", shape=shape) for shape in [(2, 3, 8, 8), (3, 3, 3, 3)])
    for nodes in [
        (
            ht.max_pool_op(x, 2),
            ht.max_pool2d_op(x, 2, 2, 0, 2),
            ht.max_pool_op(x, 2, ceil_mode=True),
        ),
        (ht.avg_pool_op(x, 2, padding="same"), ht.adaptive_avg_pool_op(x, 4)),
        (ht.adaptive_avg_pool_op(x, (8, 3)), ht.adaptive_avg_pool_op(x, (None, 3))),
        (ht.conv_op(x, w, padding="same"), ht.conv2d_op(x, w, [(1, 1), 1])),
        (
            ht.conv_transpose_op(x, w, stride=4, padding="same"),
            ht.conv_transpose_op(x, w, stride=(4, 4), output_padding=1),
        ),
        (ht.reduce_sum_op(x, [-1, 0]), ht.reduce_sum_op(x, (0, 3), [False, False])),
    ]:
        first, *others = (
            [(s.op_type, s.op.attributes) for s in steps_of([y, *ht.gradients(y, [x])])]
            for y in nodes
        )
        assert all(first[0] == other[0] and first[-1] == other[-1] for other in others)


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_max", "argmax", "concatenate", "cumsum"])
def test_a_rule_sees_axes_in_order_and_counted_from_the_front(name):
    found = [
        list(np.ravel(step.op.attributes[key]))
        for problem in problems(name, 30)
        for step in steps_of(problem.nodes)
        for key in step.op.attributes.keys() & {"axes", "axis", "dim"}
    ]
    assert found and all(axes == sorted(axes) and min(axes, default=0) >= 0 for axes in found)


def test_the_manual_names_real_ops_and_attributes():
    names = "matmul batch_matmul cast leaky_relu relu reduce_mean add minus mul div opposite conv"
    names += " ones_like conv_transpose max_pool avg_pool batch_norm softmax log_softmax"
    names += " cross_entropy_sparse binary_cross_entropy dropout"
    drawn = (problem for name in names.split() for problem in problems(name, 16))
    ops = {step.op_type: step.op for problem in drawn for step in steps_of(problem.nodes)}
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    rows = [line.split("|")[1:-1] for line in page.splitlines() if re.match(r"\| `\w+Op`", line)]
    assert len(rows) > 20
    for op_types, *columns in rows:
        for op_type in re.findall(r"`(\w+)`", op_types):
            attributes = re.findall(r"`(\w+)`", "".join(columns[2:]))
            assert set(attributes) <= ops[op_type].attributes.keys(), op_type
