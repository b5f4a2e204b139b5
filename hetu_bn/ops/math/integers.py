"""Ops that only integers have: those on bits, and exact powers."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from hetu_bn.core.dtypes import FLOATS, DType, promote
from hetu_bn.core.errors import LabelError
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.kernels.ir import Expr, constant, select, size_of
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.elementwise import ElementwiseOp, a_number, row
from hetu_bn.ops.math.arithmetic import MinimumOp
from hetu_bn.ops.shape.take import PositionsOp


def _an_integer(dtypes: Sequence[DType]) -> DType:
    if promote(dtypes) in FLOATS:
        expected = "integers that one type can hold"
        raise bad_argument("the operands", expected, " and ".join(map(str, dtypes)), True)
    return a_number(dtypes)


def _integer_row(op_type: str, expression: Callable[..., Expr]) -> type[ElementwiseOp]:
    return row(op_type, expression, result_type=_an_integer)


def _shifted(shift: Callable[[Expr, Expr], Expr], x: Expr, count: Expr, beyond: Expr) -> Expr:
    """A count that is negative, or as large as the type is wide, shifts every bit out."""
    fits = (count >= 0) & (count < 8 * size_of(x.dtype))
    return select(fits, shift(x, select(fits, count, 0)), beyond)


def _power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. A negative exponent gives the power rounded towards 0."""
    result, square = constant(1, base.dtype), base
    for bit in range(8 * size_of(base.dtype) - base.dtype.startswith("int")):
        result = select(exponent & 1 << bit, result * square, result)
        square *= square
    return select((exponent < 0) & abs(base).ne(1), 0, result)


BitwiseAndOp = _integer_row("BitwiseAndOp", operator.and_)
BitwiseOrOp = _integer_row("BitwiseOrOp", operator.or_)
BitwiseXorOp = _integer_row("BitwiseXorOp", operator.xor)
BitwiseNotOp = _integer_row("BitwiseNotOp", lambda x: x ^ -1)
LeftShiftOp = _integer_row(
    "LeftShiftOp", lambda x, count: _shifted(operator.lshift, x, count, constant(0, x.dtype))
)
RightShiftOp = _integer_row(
    "RightShiftOp",
    lambda x, count: _shifted(operator.rshift, x, count, 0 - (x < 0).astype(x.dtype)),
)
IntegerPowOp = _integer_row("IntegerPowOp", _power)


class RequireZerosOp(PositionsOp):
    """The check on an integer's exponents, which gets those that are negative and else zeros."""

    size, wraps = 1, False

    def bad_index(self, index: float) -> LabelError:
        problem = f"an integer has no negative power such as {index:.0f}; cast it to a float first"
        return self.error(LabelError, problem)


class CheckedPowOp(IntegerPowOp):  # type: ignore[valid-type,misc]
    """`IntegerPowOp`, for which a negative exponent is an error, as in NumPy."""

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        base, exponent = self.inputs
        if np.issubdtype(exponent.dtype, np.signedinteger):
            zeros = RequireZerosOp(MinimumOp(exponent, zeroslike_op(exponent)), name=self.name)
            exponent += zeros.astype(exponent.dtype)  # or the planner would drop the check
        return IntegerPowOp(base, exponent)
