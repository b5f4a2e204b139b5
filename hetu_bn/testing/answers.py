"""The results that a right kernel may give for a step."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.numpy import evaluate
from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.dtypes import FLOAT64, FLOATS, HALVES, Array, DType, widened
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.foreach import ForEachOp
from hetu_bn.ops.base.planned import ReorderOp, TransferOp
from hetu_bn.runtime.replay import reference, widest
from hetu_bn.testing.rounding import (
    Bounded,
    arithmetic_of,
    default_tolerance,
    described_errors,
    epsilon,
    for_each_errors,
    largest_number,
)

# By the start of `op_type`. Each result is a sum of products of the float inputs' elements.
_SUMS = (
    *("Conv", "MatMul", "BatchMatMul", "AvgPool", "AdaptiveAvgPool"),
    *("ScatterAdd", "MergeRows", "CumSum", "MaxPool2dGradient"),
)
# The input of a sum that is no factor, and only says where the terms go.
_STEERING = {"MaxPool2dGradientOp": 0, "TakeOp": 1, "ScatterAddOp": 1, "MergeRowsOp": 1}
# These multiply x by a function of it that goes to 0 at one end. There a textbook's formula rounds
# by the size of x, and gives 0 * inf.
_GATED = ("Gelu", "Silu", "Mish", "Hardswish", "BinaryCrossEntropy")


def _exact(step: Step, inputs: Sequence[Array]) -> list[Any]:
    """All outputs of an unfused step, in float64."""
    op = step.op
    if not isinstance(op, Builtin) or isinstance(op, ReorderOp | TransferOp):
        return reference(step, inputs)
    # An update depends on its variables' own types: it skips what would overflow them, and drops a
    # float32 copy that no longer rounds to its weight.
    if op.writes:
        inputs = [x.astype(value.dtype) for x, value in zip(inputs, step.inputs, strict=True)]
    outputs = [np.empty(y.shape, y.dtype if op.writes else widest(y.dtype)) for y in step.outputs]
    evaluate(op, outputs, inputs)
    return [out.astype(widest(out.dtype), copy=False) for out in outputs]


def _is_sum(step: Step) -> bool:
    return step.op_type.startswith(_SUMS) or (step.op_type == "TakeOp" and len(step.inputs) == 3)


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _errors(step: Step, inputs: Sequence[Bounded], exact: Sequence[Array]) -> list[Any]:
    """How far the arithmetic of an unfused step may be off, for each output."""
    op, values = step.op, [x.value for x in inputs]
    if isinstance(op, DescribedOp):
        errors = described_errors(op, step, inputs)
        if step.op_type.startswith(_GATED):
            factors = [np.abs(_finite(x)) for x in values[: 1 + ("Gradient" in step.op_type)]]
            errors[0] = errors[0] + math.prod(factors) * 16 * epsilon(arithmetic_of(step))
        return errors
    if isinstance(op, ForEachOp):
        return for_each_errors(op, step, values)
    tolerance = default_tolerance([value.dtype for value in (*step.inputs, *step.outputs)])
    if tolerance and _is_sum(step):
        # The scale of a sum is the root of its terms' squares: that of its own window or row.
        squares = [
            x if i == _STEERING.get(step.op_type) else _finite(x.astype(FLOAT64)) ** 2
            for i, x in enumerate(values)
        ]
        if step.op_type.startswith("Conv") and "Filter" not in step.op_type and squares[1].size:
            # Winograd's algorithm mixes a filter's taps, so a small one rounds like the others.
            squares[1] += squares[1].mean(tuple(range(2, squares[1].ndim)), keepdims=True) / 16
        scale, arithmetic = np.sqrt(_exact(step, squares)[0]), arithmetic_of(step)
        # Like terms all round the same way, so the error of their sum grows with their number.
        size = np.abs(_finite(exact[0]))
        drift = size * _finite(size / scale) ** 2 * epsilon(arithmetic) / 8
        error = tolerance * scale + drift + np.finfo(arithmetic).tiny
        return [np.where(scale * 64 < largest_number(arithmetic), error, np.inf)]
    if step.op_type == "FoldBatchNormOp" or not isinstance(op, Builtin):
        return [tolerance * np.abs(_finite(y)).max(initial=0) for y in exact]
    return [0.0] * len(exact)  # the others only move or choose values


def _undefined(step: Step, inputs: Sequence[Array], exact: Array) -> tuple[Any, Any]:
    """Where right algorithms differ on inputs that are not finite.

    Returns the places that may hold NaN or infinity, and those that may hold anything.
    """
    kind, op = step.op_type, step.op
    x = inputs[0]
    if kind.startswith("Conv"):
        # It may skip its padding, or multiply those zeros by a weight that is not finite.
        return not np.isfinite(inputs[1]).all(), False
    if kind.startswith(("MaxPool2dGradient", "MaxPool2dGather")):
        # A maximum that is NaN or -inf has no derivative, and cuDNN does not say who gets it.
        return False, ~(x > -np.inf).all(tuple(range(2, x.ndim)), keepdims=True)
    if "Softmax" in kind:
        # Subtracting an infinite maximum makes NaN of the whole row.
        rows = ~np.isfinite(x.max(-1, keepdims=True))
        return rows.reshape(exact.shape) if rows.size == exact.size else rows, False
    if isinstance(op, DescribedOp) and op.leads:
        return ~np.isfinite(exact), False  # centring turns infinity into NaN
    unsettled = np.isnan(x) if kind.endswith("GradientOp") and "Pool" not in kind else False
    if kind.startswith(_GATED):
        return np.isinf(x), unsettled | (np.isinf(x) & np.isnan(exact))
    return False, unsettled


@dataclasses.dataclass
class Answer:
    """The right values of one output."""

    exact: Array
    allowed: Any = 0.0  # how far each element may be from that
    may_be_nan: Any = False  # or infinite


def _inside_a_kernel(answer: Answer, dtype: DType) -> Bounded:
    """A fused kernel may round an inner value to its type, or keep it wide."""
    y, error = answer.exact, answer.allowed
    if dtype in FLOATS:
        least = 2.0**-24 if dtype == np.float16 else np.finfo(widened(dtype)).tiny
        rounds = np.isfinite(y) & ((error > 0) | (y.astype(dtype) != y) | _is_subnormal(y, dtype))
        error = error + np.where(rounds, epsilon(dtype) * np.abs(y) + least, 0)
        error = np.where(np.isfinite(y) & (abs(y) + error > largest_number(dtype)), np.inf, error)
    return Bounded(y, np.where(answer.may_be_nan, np.inf, error))


def _exact_values(step: Step, inputs: Sequence[Array]) -> dict[Value, Array]:
    """The step's inputs, outputs and inner values."""
    exact = {value: x.astype(widest(x.dtype)) for value, x in zip(step.inputs, inputs, strict=True)}
    for part in step.unfused:
        exact.update(zip(part.outputs, _exact(part, [exact[x] for x in part.inputs]), strict=True))
    return exact


def _answers(step: Step, exact: Mapping[Value, Array]) -> dict[Value, Answer]:
    """With the errors followed from one part of a fused step to the next."""
    known, answers = {value: Bounded(exact[value], 0.0) for value in step.inputs}, {}
    for part in step.unfused:
        inputs, outputs = ([exact[v] for v in values] for values in (part.inputs, part.outputs))
        errors = _errors(part, [known[x] for x in part.inputs], outputs)
        is_finite = all(np.isfinite(x).all() for x in inputs)
        for value, y, error in zip(part.outputs, outputs, errors, strict=True):
            may_be_nan, anything = (False, False) if is_finite else _undefined(part, inputs, y)
            if part.op_type == "CastOp" and inputs[0].dtype.kind == "f" and y.dtype.kind in "iu":
                limits = np.iinfo(y.dtype)  # no standard says what becomes of a float beyond them
                anything = ~((inputs[0] > limits.min - 1.0) & (inputs[0] < limits.max + 1.0))
            answers[value] = Answer(y, np.where(anything, np.inf, error), may_be_nan)
            if step.parts:
                known[value] = _inside_a_kernel(answers[value], value.dtype)
    return answers


def _wrong(got: Array, answer: Answer, share: float) -> Any:
    """Which elements are not among the right values. Each may be off by its own `share` too."""
    exact, allowed = answer.exact, answer.allowed
    right = got == exact.astype(got.dtype)
    if right.all():
        return ~right
    gap = np.abs(np.subtract(got, exact, dtype=FLOAT64))
    if got.dtype not in FLOATS:
        return ~(right | ((allowed > 0) & (gap <= allowed)))
    wide, tiny = got.astype(FLOAT64), np.finfo(widened(got.dtype)).tiny
    least = 2.0**-24 if got.dtype == np.float16 else tiny
    size = np.abs(_finite(exact))
    allowed = allowed + share * size + least * (share > 0)
    right |= (gap <= allowed) | np.isinf(allowed) | (np.isnan(wide) & np.isnan(exact))
    right |= got == exact.astype(widened(got.dtype)).astype(got.dtype)  # rounded twice
    right |= (wide == 0) & (np.abs(exact) < tiny)  # a device may flush subnormal numbers
    overflows = (size + allowed > largest_number(got.dtype)) & (wide == np.sign(exact) * np.inf)
    return ~(right | overflows | (answer.may_be_nan & ~np.isfinite(wide)))


def mismatch(got: Array, exact: Array, wrong: Array) -> str | None:
    """Describes the worst of the wrong elements, if there is one."""
    if not wrong.any():
        return None
    gap = np.abs(np.subtract(got, exact, dtype=FLOAT64))
    worst = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, gap, -1)), got.shape)))
    found, right = (
        f"{float(x[worst]):.8g}" if x.dtype in FLOATS else x[worst] for x in (got, exact)
    )
    return (
        f"{found} at {worst} where the reference has {right}; "
        f"{wrong.sum()} of {wrong.size} values differ"
    )


_RANDOM = "DropoutMaskOp", "RandomValuesOp"


def _drawn(step: Step, got: Array) -> str | None:
    """Any generator may be used, so this only holds the values against their range."""
    op: Any = step.op
    values = got.astype(FLOAT64)
    if step.op_type == "DropoutMaskOp":
        kept = np.full(got.shape, 1 / op.keep_prob)
        off = np.abs(values - kept) <= default_tolerance([got.dtype]) * kept
        return mismatch(got, kept, ~(off | ((values == 0) & (op.keep_prob < 1))))
    low, high = np.array(op.settings).astype(got.dtype).astype(FLOAT64)
    if op.distribution == "normal":
        inside = np.abs(values - low) <= 8 * high + default_tolerance([got.dtype]) * abs(low)
    else:
        inside = (values >= low) & ((values < high) | (values == low))
    return None if inside.all() else f"{values[~inside][0]:.8g}, which is out of range"


def first_problem(
    step: Step, inputs: Sequence[Array], outputs: Sequence[Any], tolerance: float | None
) -> str | None:
    """What is wrong with a kernel's outputs. A `tolerance` is relative to an output's largest."""
    if not step.parts and step.op_type in _RANDOM:
        return _drawn(step, outputs[0])
    if any(part.op_type in _RANDOM for part in step.parts):
        return None
    problem = _first_wrong_output(step, inputs, outputs, tolerance)
    # A device may also read subnormal numbers as zeros.
    if problem and not _first_wrong_output(step, [*map(_flushed, inputs)], outputs, tolerance):
        return None
    return problem


def _is_subnormal(x: Array, dtype: DType) -> Any:
    return (x != 0) & (np.abs(x) < np.finfo(widened(dtype)).tiny)


def _flushed(x: Array) -> Array:
    return np.where(_is_subnormal(x, x.dtype), np.zeros_like(x), x) if x.dtype in FLOATS else x


def _first_wrong_output(
    step: Step, inputs: Sequence[Array], outputs: Sequence[Any], tolerance: float | None
) -> str | None:
    exact, answers = _exact_values(step, inputs), None
    is_cast = step.op_type in ("CastOp", "RoundOp") and not step.parts
    computes = not is_cast and (isinstance(step.op, DescribedOp | ForEachOp) or _is_sum(step))
    fine = default_tolerance([arithmetic_of(step)]) / 5
    for index, (value, got) in enumerate(zip(step.outputs, outputs, strict=True)):
        if got is None:
            continue
        y = exact[value]
        slack = 0.0 if tolerance is None else tolerance * np.abs(_finite(y)).max(initial=0)
        share = computes * (default_tolerance([got.dtype]) if got.dtype in HALVES else fine)
        # Finding the error bounds takes long, and most results are close enough to need none.
        if not _wrong(got, Answer(y, slack), share).any():
            continue
        answers = answers or _answers(step, exact)
        answers[value].allowed += slack
        if found := mismatch(got, y, _wrong(got, answers[value], share)):
            return found + (f" in output {index}" if index else "")
    return None
