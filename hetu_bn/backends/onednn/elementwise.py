"""Activations and arithmetic. The output lies like the first full-size input."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_links.onednn import elementwise
from cpu_links.onednn.library import Algorithm
from cpu_links.onednn.memory import dense
from cpu_links.onednn.primitive import Primitive
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import (
    Extreme,
    kernel,
    or_reference,
    require_fast,
    require_within,
    rule,
)
from hetu_bn.backends.steps import Layout, Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import Array
from hetu_bn.graph.node import Op
from hetu_bn.kernels.native import chain
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.math.arithmetic import AddOp, DivByConstOp, DivOp, MinusOp, MulOp, ScaleShiftOp
from hetu_bn.ops.math.unary import (
    AbsOp,
    GeluGradientOp,
    GeluOp,
    LeakyReluOp,
    ReluGradientOp,
    ReluOp,
    SigmoidOp,
    SqrtOp,
    TanhOp,
)

_UNARY: dict[type, Algorithm] = {
    TanhOp: Algorithm.ELTWISE_TANH,
    SigmoidOp: Algorithm.ELTWISE_LOGISTIC,
    SqrtOp: Algorithm.ELTWISE_SQRT,
    AbsOp: Algorithm.ELTWISE_ABS,
}
_BINARY = {
    AddOp: Algorithm.BINARY_ADD,
    MinusOp: Algorithm.BINARY_SUB,
    MulOp: Algorithm.BINARY_MUL,
    DivOp: Algorithm.BINARY_DIV,
}
_LARGEST = float(np.finfo(np.float32).max)
_MINUS_ZERO_BITS = np.iinfo(np.int32).min

_Bind = Callable[[Sequence[Any], Sequence[Any], Any], Call]


def _flat(
    step: Step, primitive: Primitive, overwritten: int | None, bind: _Bind | None = None
) -> Offer:
    """All operands lie alike, so that the primitive can see them as vectors.

    `bind` is for a kernel that does more than hand the primitive its inputs and output.
    """
    require(len({x.shape for x in step.inputs + step.outputs}) == 1, "its operands broadcast")
    order = step.inputs[0].order
    offer = kernel(
        primitive,
        input_layouts=dict.fromkeys(range(len(step.inputs)), order),
        output_layouts={0: order},
        overwrites={} if overwritten is None else {0: [overwritten]},
    )
    return offer if bind is None else dataclasses.replace(offer, bind=bind)


@rule(*_UNARY)
def unary(op: Op, step: Step, options: Options) -> Offer:
    return _flat(step, elementwise.unary(_UNARY[type(op)], dense([step.inputs[0].size])), 0)


@rule(ScaleShiftOp)
def scale_shift(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    vector = dense([step.inputs[0].size])
    factor, shift = op.attributes["scale"], op.attributes["shift"]
    if shift:
        linear = elementwise.unary(Algorithm.ELTWISE_LINEAR, vector, factor, shift)
        return _flat(step, linear, 0)
    # Adding a shift of 0 would turn -0 into +0.
    return _with_number(step, Algorithm.BINARY_MUL, factor)


@rule(DivByConstOp)
def divide(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    return _with_number(step, Algorithm.BINARY_DIV, op.attributes["divisor"])


def _with_number(step: Step, algorithm: Algorithm, number: float) -> Offer:
    primitive = elementwise.binary(algorithm, dense([step.inputs[0].size]), dense([1]))
    with np.errstate(over="ignore"):
        operand = np.array([number], np.float32)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return primitive.bind([inputs[0], operand, *outputs], scratch)

    return _flat(step, primitive, 0, bind)


@rule(ReluOp, LeakyReluOp)
def relu(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    primitive = elementwise.relu(dense([step.inputs[0].size]), op.attributes["slope"])

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return primitive.bind([*inputs, *inputs, *outputs], scratch)

    return _flat(step, primitive, 0, bind)


def _require_selectable(y: Array, dy: Array) -> None:
    """oneDNN multiplies dy by 0 or 1 where it should select, and takes NaN for positive."""
    require_within(_LARGEST, dy)
    if np.isnan(y.max()) or dy.view(np.int32).min() == _MINUS_ZERO_BITS:
        raise Extreme


@rule(ReluGradientOp)
def relu_gradient(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    vector = dense([step.inputs[0].size])
    primitive = elementwise.unary_backward(Algorithm.ELTWISE_RELU, vector, op.attributes["slope"])
    add_zero = elementwise.unary(Algorithm.ELTWISE_LINEAR, vector, 1.0, 0.0)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        check = functools.partial(_require_selectable, *inputs)
        calls: list[Call] = [check, primitive.bind([*inputs, *outputs], scratch)]
        if not op.attributes["slope"]:  # a negative dy times 0 is -0
            calls.append(add_zero.bind([*outputs, *outputs]))
        return or_reference(chain(calls), op, inputs, outputs)

    return _flat(step, primitive, 1, bind)


@rule(GeluOp)
def gelu(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    primitive = elementwise.unary(Algorithm.ELTWISE_GELU_ERF, dense([step.inputs[0].size]))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (x,), (y,) = inputs, outputs
        # oneDNN may double x before it halves it, and gives +0 for -0 and far below zero.
        check = functools.partial(require_within, _LARGEST / 2, x)
        sign = functools.partial(np.copysign, y, x, y)
        call = chain([check, primitive.bind([x, y], scratch), sign])
        return or_reference(call, op, inputs, outputs)

    return _flat(step, primitive, None, bind)


@rule(GeluGradientOp)
def gelu_gradient(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    primitive = elementwise.unary_backward(Algorithm.ELTWISE_GELU_ERF, dense([step.inputs[0].size]))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # oneDNN's slope reaches 0 early, which makes NaN of an infinite gradient.
        check = functools.partial(require_within, _LARGEST, *inputs)
        call = chain([check, primitive.bind([*inputs, *outputs], scratch)])
        return or_reference(call, op, inputs, outputs)

    return _flat(step, primitive, 1, bind)


@rule(*_BINARY)
def binary(op: ElementwiseOp, step: Step, options: Options) -> Offer:
    out, algorithm = step.outputs[0], _BINARY[type(op)]
    if all(value.shape == out.shape for value in step.inputs):
        vector = dense([out.size])
        return _flat(step, elementwise.binary(algorithm, vector, vector), 0)
    full = 0 if step.inputs[0].shape == out.shape or isinstance(op, MinusOp | DivOp) else 1
    left, right = step.inputs[full], step.inputs[1 - full]
    require(left.shape == out.shape, "the first operand would have to broadcast")
    padded = (1,) * (len(out.shape) - len(right.shape)) + right.shape
    shapes = ([shape[axis] for axis in left.order] for shape in (left.shape, padded))
    primitive = elementwise.broadcasting(algorithm, *shapes)
    require_fast(primitive)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return primitive.bind([inputs[full], inputs[1 - full], *outputs], scratch)

    missing = len(padded) - len(right.shape)
    order = tuple(axis - missing for axis in left.order if axis >= missing)
    layouts: dict[int, Layout] = {1 - full: order}
    return Offer(
        bind,
        primitive.implementation,
        layouts,
        {0: left.order},
        primitive.scratch_bytes,
        {0: [full]},
    )
