"""Activations and arithmetic. The output lies like the first full-size input."""

from collections.abc import Sequence
from typing import Any

from cpu_links.onednn import elementwise
from cpu_links.onednn.library import Algorithm
from cpu_links.onednn.memory import dense
from cpu_links.onednn.primitive import Primitive, rectifier
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import described, kernel, require_fast, rule
from hetu_bn.devices import Call
from hetu_bn.graph.node import Op
from hetu_bn.ir import Kernel, Layout, Options, Step, plain
from hetu_bn.ops.arithmetic import AddOp, BinaryOp, DivOp, MinusOp, MulOp, ScaleShiftOp
from hetu_bn.ops.unary import (
    AbsOp,
    GeluGradientOp,
    GeluOp,
    ReluGradientOp,
    ReluOp,
    SigmoidOp,
    SqrtOp,
    TanhOp,
)

_UNARY: dict[type, Algorithm] = {
    TanhOp: Algorithm.ELTWISE_TANH,
    SigmoidOp: Algorithm.ELTWISE_LOGISTIC,
    GeluOp: Algorithm.ELTWISE_GELU_ERF,
    SqrtOp: Algorithm.ELTWISE_SQRT,
    AbsOp: Algorithm.ELTWISE_ABS,
}
_BINARY = {
    AddOp: Algorithm.BINARY_ADD,
    MinusOp: Algorithm.BINARY_SUB,
    MulOp: Algorithm.BINARY_MUL,
    DivOp: Algorithm.BINARY_DIV,
}


def _flat(step: Step, primitive: Primitive, overwritten: int) -> Kernel:
    """All operands lie alike, so that the primitive can see them as vectors."""
    order = step.inputs[0].order
    return kernel(
        primitive,
        input_layouts=dict.fromkeys(range(len(step.inputs)), order),
        output_layouts={0: order},
        overwrites={0: [overwritten]},
    )


@rule(*_UNARY, ReluOp, ScaleShiftOp)
def unary(op: Op, step: Step, options: Options) -> Kernel:
    vector = dense([step.inputs[0].size])
    if isinstance(op, ReluOp):
        primitive = elementwise.unary(rectifier(op.slope), vector, op.slope)
    elif isinstance(op, ScaleShiftOp):
        primitive = elementwise.unary(Algorithm.ELTWISE_LINEAR, vector, op.scale, op.shift)
    else:
        primitive = elementwise.unary(_UNARY[type(op)], vector)
    return _flat(step, primitive, 0)


@rule(ReluGradientOp, GeluGradientOp)
def unary_backward(op: Op, step: Step, options: Options) -> Kernel:
    vector = dense([step.inputs[0].size])
    if isinstance(op, ReluGradientOp):
        return _flat(step, elementwise.unary_backward(Algorithm.ELTWISE_RELU, vector, op.slope), 1)
    return _flat(step, elementwise.unary_backward(Algorithm.ELTWISE_GELU_ERF, vector), 1)


@rule(*_BINARY)
def binary(op: BinaryOp, step: Step, options: Options) -> Kernel:
    out, algorithm = step.outputs[0], _BINARY[type(op)]
    if all(value.shape == out.shape for value in step.inputs):
        vector = dense([out.size])
        return _flat(step, elementwise.binary(algorithm, vector, vector), 0)
    full = 0 if step.inputs[0].shape == out.shape or isinstance(op, MinusOp | DivOp) else 1
    left, right = step.inputs[full], step.inputs[1 - full]
    require(left.shape == out.shape, "the first operand would have to broadcast")
    padded = (1,) * (len(out.shape) - len(right.shape)) + right.shape
    alike = len(right.shape) == len(out.shape)
    order = left.order if alike else plain(padded)
    primitive = elementwise.binary(algorithm, described(left), dense(padded, order))
    require_fast(primitive)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return primitive.bind([inputs[full], inputs[1 - full], *outputs], scratch)

    layouts: dict[int, Layout] = {1 - full: order if alike else plain(right.shape)}
    return Kernel(
        bind,
        primitive.implementation,
        layouts,
        {0: left.order},
        primitive.scratch_bytes,
        {0: [full]},
    )
