"""Elementwise functions, matrix products and reductions that take several of our ops."""

import math
from collections.abc import Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOAT64, FLOATS, INT64, widened
from hetu_bn.core.shapes import Shape, axis_index, axis_indices
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import ConstantOp, oneslike_op, stop_gradient_op, zeroslike_op
from hetu_bn.ops.math import unary
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.integers import IntegerPowOp
from hetu_bn.ops.math.matmul import batch_matmul_op, linear_op, matmul_op
from hetu_bn.ops.math.product import ReduceMulOp
from hetu_bn.ops.math.reduction import ReduceMaxOp, ReduceMinOp, ReduceSumOp
from hetu_bn.ops.nn import activations
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import as_type, rank_of, reshaped, scalar, sizes_of


def ceil(x: Op) -> Op:
    """Rounds up."""
    return -unary.FloorOp(-x) if x.dtype in FLOATS else x


def trunc(x: Op) -> Op:
    """Rounds towards 0."""
    return where_op(x < 0, ceil(x), unary.FloorOp(x)) if x.dtype in FLOATS else x


def rint(x: Op) -> Op:
    """Rounds to the nearest integer, and a half to the even one."""
    if x.dtype not in FLOATS:
        return x
    low = unary.FloorOp(x)
    is_odd, rest = unary.FloorOp(low * 0.5) * 2 < low, x - low
    return where_op((rest > 0.5) | ((rest == 0.5) & is_odd), low + 1, low)


def power(base: Op, exponent: Any) -> Op:
    """base ** exponent in the base's type, for an exponent that is a node or a number.

    An integer to a negative power is rounded towards 0.
    """
    if isinstance(exponent, ConstantOp) and not exponent.value.ndim and base.dtype not in FLOATS:
        exponent = exponent.value.item()
    if base.dtype in FLOATS or (isinstance(exponent, int) and 0 <= exponent < 128):
        return as_type(base**exponent, base.dtype)
    if isinstance(exponent, int) or (isinstance(exponent, Op) and exponent.dtype not in FLOATS):
        return as_type(IntegerPowOp(as_type(base, INT64), scalar(exponent, INT64)), base.dtype)
    return as_type(as_type(base, FLOAT64) ** exponent, base.dtype)


def clip(x: Op, low: Any, high: Any) -> Op:
    """x within two numbers or nodes. None is no limit, and `high` wins if they cross."""
    limits = [limit for limit in (low, high) if limit is not None]
    if x.dtype in FLOATS and all(isinstance(n, int | float) and n == n for n in limits):
        return unary.clamp_op(x, min=None if low is None else min(limits), max=high)
    if low is not None:
        low = scalar(low, x.dtype)
        x = where_op((x < low) | (low != low), low, x)
    if high is not None:
        high = scalar(high, x.dtype)
        x = where_op((x > high) | (high != high), high, x)
    return x


def gelu(x: Op, approximate: str) -> Op:
    """GELU, exact for "none" and with a tanh for "tanh"."""
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}")
    if approximate == "none":
        return unary.gelu_op(x)
    return x * 0.5 * (1 + unary.tanh_op((x + 0.044715 * x**3) * math.sqrt(2 / math.pi)))


def elu(x: Op, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Op:
    """scale * (x if x > 0 else alpha * (exp(x * input_scale) - 1)): ELU, SELU and CELU."""
    if alpha == scale == input_scale == 1:
        return activations.elu_op(x)
    below = unary.Expm1Op(unary.clamp_op(x, max=0) * input_scale)
    return where_op(x > 0, x, below * alpha) * scale


def product(a: Op, b: Op, flip_a: bool = False, flip_b: bool = False) -> Op:
    """NumPy's matmul, in which a vector is a row on the left and a column on the right."""
    if rank_of(b) == 2 and rank_of(a) > 2 and not flip_a:
        return linear(a, b, None, flip_b)
    row, column = rank_of(a) == 1, rank_of(b) == 1
    a = shapes.unsqueezed(a, [0]) if row else a
    b = shapes.unsqueezed(b, [1]) if column else b
    multiply = matmul_op if rank_of(a) == rank_of(b) == 2 else batch_matmul_op
    y = multiply(a, b, flip_a and not row, flip_b and not column)
    added = [axis for axis, is_added in ((-2, row), (-1, column)) if is_added]
    return shapes.squeezed(y, added) if added else y


def linear(x: Op, weight: Op, bias: Op | None, flip: bool) -> Op:
    """x @ weight + bias as one matrix product, however many axes x has."""
    rows = x if rank_of(x) == 2 else shapes.flattened(x, rank_of(x) - 1)
    if bias is None:
        y = matmul_op(rows, weight, trans_B=flip)
    else:
        y = linear_op(rows, weight, bias, trans_B=flip)
    return y if rows is x else reshaped(y, [*sizes_of(x)[:-1], sizes_of(y)[1]])


def reduced_axes(x: Op, axes: Sequence[int] | None) -> tuple[int, ...]:
    """These axes counted from 0, or all of them if none is given."""
    rank = rank_of(x)
    return axis_indices(axes or range(rank), rank) if rank else ()


def norm(x: Op, order: float, axes: Any, keepdims: Any, scalar_shape: Shape = ()) -> Op:
    """The vector norm over some axes. Where it is 0, so is its gradient."""
    over: dict[str, Any] = {
        "axes": None if axes is None else tuple(axes),
        "scalar_shape": scalar_shape,
    }
    over["keepdims"] = keepdims if isinstance(keepdims, tuple) else bool(keepdims)
    size = abs(as_type(x, widened(x.dtype)) if x.dtype in FLOATS else x)
    if order in (0, 1):
        return ReduceSumOp(size if order else size != 0, **over)
    if abs(order) == math.inf:
        return (ReduceMaxOp if order > 0 else ReduceMinOp)(size, **over)
    size = size if x.dtype in FLOATS else as_type(size, FLOAT64)
    powers = size**order if order > 1 else flat_at_zero(size, order)
    return flat_at_zero(ReduceSumOp(powers, **over), 1 / order)


def flat_at_zero(x: Op, exponent: float) -> Op:
    """x ** exponent, with a gradient of 0 at 0 in place of an infinite one."""
    is_zero, there = x == 0, scalar(0 if exponent > 0 else math.inf, x.dtype)
    return where_op(is_zero, there, where_op(is_zero, oneslike_op(x), x) ** exponent)


def log_sum_exp(x: Op, axes: Sequence[int], keepdims: bool) -> Op:
    """log(sum(exp(x))), without overflow."""
    x = as_type(x, widened(x.dtype))
    if 0 in (sizes_of(x)[axis] for axis in axes):
        return unary.LogOp(x.sum(axes, keepdims))
    top = stop_gradient_op(x.max(axes, True))
    top = where_op(unary.abs_op(top) < math.inf, top, zeroslike_op(top))
    y = unary.LogOp(unary.exp_op(x - top).sum(axes, True)) + top
    return y if keepdims else shapes.squeezed(y, axes)


def multiplied(x: Op, axes: Sequence[int], keepdims: bool) -> Op:
    """The product over some axes."""
    return ReduceMulOp(x, axes=tuple(axes), keepdims=bool(keepdims))


def shifted(x: Op, axis: int, distance: int) -> Op:
    """x moved towards the end of an axis, with zeros coming in."""
    margins = [(0, 0)] * rank_of(x)
    margins[axis_index(axis, rank_of(x))] = distance, -distance
    return shapes.padded(x, margins, "constant")


def arg_extreme(x: Op, axis: int, keepdims: bool, largest: bool) -> Op:
    """The position of the first largest, or smallest, value along an axis."""
    if not largest:
        x = -x if x.dtype in FLOATS else scalar(-1, x.dtype) - x  # which cannot overflow
    index = x.argmax(axis)
    return shapes.unsqueezed(index, [axis]) if keepdims else index
