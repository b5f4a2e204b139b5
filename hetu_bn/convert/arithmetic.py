"""Elementwise functions, matrix products and reductions that take several of our ops."""

import math
from collections.abc import Sequence
from typing import Any

from hetu_bn.convert import shapes
from hetu_bn.convert.model import require
from hetu_bn.convert.shapes import as_type, rank_of, reshaped, scalar, sizes_of
from hetu_bn.dtypes import FLOAT64, FLOATS, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import axis_index, axis_indices
from hetu_bn.ops import activations, unary
from hetu_bn.ops.arithmetic import where_op
from hetu_bn.ops.basic import oneslike_op, stop_gradient_op, zeroslike_op
from hetu_bn.ops.matmul import batch_matmul_op, linear_op, matmul_op
from hetu_bn.ops.product import ReduceMulOp


def absolute(x: Op) -> Op:
    """|x|, exact for integers too."""
    return unary.abs_op(x) if x.dtype in FLOATS else where_op(x < 0, negative(x), x)


def negative(x: Op) -> Op:
    """-x, exact for integers too."""
    return -x if x.dtype in FLOATS else scalar(0, x.dtype) - x


def floor(x: Op) -> Op:
    """Rounds down."""
    return unary.FloorOp(x) if x.dtype in FLOATS else x


def ceil(x: Op) -> Op:
    """Rounds up."""
    return -floor(-x) if x.dtype in FLOATS else x


def trunc(x: Op) -> Op:
    """Rounds towards 0."""
    return where_op(x < 0, ceil(x), floor(x))


def rint(x: Op) -> Op:
    """Rounds to the nearest integer, and a half to the even one."""
    if x.dtype not in FLOATS:
        return x
    low = floor(x)
    is_odd, rest = floor(low * 0.5) * 2 < low, x - low
    return where_op((rest > 0.5) | ((rest == 0.5) & is_odd), low + 1, low)


def quotient(a: Op, b: Op, rounds_down: bool) -> Op:
    """a / b, rounded down or towards 0."""
    exact = as_type(a, FLOAT64) / b
    return as_type(floor(exact) if rounds_down else trunc(exact), a.dtype)


def remainder(a: Op, b: Op, rounds_down: bool) -> Op:
    """What `quotient` leaves over: it has the sign of b if that rounds down, and else that of a."""
    if a.dtype not in FLOATS:
        return a - quotient(a, b, rounds_down) * b
    wide = as_type(a, FLOAT64)
    whole = quotient(wide, b, rounds_down)
    # Beside an infinite b the quotient is 0, and their product would be NaN.
    rest = where_op(whole == 0, wide, wide - whole * b)
    if rounds_down:
        rest = where_op((unary.abs_op(b) == math.inf) & (rest * b < 0), b, rest)
    return as_type(rest, a.dtype)


def power(base: Op, exponent: Any) -> Op:
    """base ** exponent in the base's type, for an exponent that is a node or a number."""
    if base.dtype in FLOATS:
        return as_type(base**exponent, base.dtype)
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


def relu(x: Op) -> Op:
    """max(x, 0), exact for integers too."""
    return unary.relu_op(x) if x.dtype in FLOATS else clip(x, 0, None)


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
    return shapes.squeezed(y, [-2] * row + [-1] * column) if row or column else y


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


def norm(x: Op, order: float, axes: Sequence[int], keepdims: bool) -> Op:
    """The vector norm over some axes. Where it is 0, so is its gradient."""
    size = unary.abs_op(as_type(x, widened(x.dtype) if x.dtype in FLOATS else FLOAT64))
    if order in (0, 1):
        return (size if order else size != 0).sum(axes, keepdims)
    if abs(order) == math.inf:
        return size.max(axes, keepdims) if order > 0 else size.min(axes, keepdims)
    return root((size**order).sum(axes, keepdims), order)


def root(x: Op, order: float) -> Op:
    """x ** (1 / order), with a gradient of 0 at 0 in place of an infinite one."""
    is_zero = x == 0
    return where_op(is_zero, zeroslike_op(x), where_op(is_zero, oneslike_op(x), x) ** (1 / order))


def log_sum_exp(x: Op, axes: Sequence[int], keepdims: bool) -> Op:
    """log(sum(exp(x))), without overflow."""
    if 0 in (sizes_of(x)[axis] for axis in axes):
        return unary.LogOp(x.sum(axes, keepdims))
    top = stop_gradient_op(x.max(axes, True))
    top = where_op(unary.abs_op(top) < math.inf, top, zeroslike_op(top))
    y = unary.LogOp(unary.exp_op(x - top).sum(axes, True)) + top
    return y if keepdims else shapes.squeezed(y, axes)


def multiplied(x: Op, axes: Sequence[int], keepdims: bool) -> Op:
    """The product over some axes."""
    return ReduceMulOp(x, axes=tuple(axes), keepdims=bool(keepdims))


def cumulative_sum(x: Op, axis: int) -> Op:
    """NumPy's `cumsum` along an axis of fixed size, by adding ever more distant neighbours."""
    for level in range(max(shapes.fixed_size(x, axis) - 1, 0).bit_length()):
        x = x + shifted(x, axis, 2**level)
    return x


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
