"""The inverse trigonometric and hyperbolic functions. Outside its domain each gives NaN."""

from collections.abc import Callable

import numpy as np

from hetu_bn.core.dtypes import widened
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.ops.base.basic import oneslike_op, stop_gradient_op
from hetu_bn.ops.elementwise import row
from hetu_bn.ops.math.arithmetic import MaximumOp, where_op
from hetu_bn.ops.math.unary import abs_op, clamp_op, rsqrt_op


def _times(slope: Callable[[Op], Op]) -> Callable[[Op, Op, Op], Op]:
    """The derivative from its slope, which half precision would overflow on the way."""
    return lambda g, y, x: g * slope(x.astype(widened(x.dtype)))


def _unit(a: Op, b: Op) -> Op:
    """Divided by this, the two have squares that neither overflow nor both vanish."""
    info = np.finfo(a.dtype)
    larger = MaximumOp(abs_op(a), abs_op(b))
    return stop_gradient_op(clamp_op(larger, min=float(info.tiny), max=float(info.max)))


def _asinh_slope(x: Op) -> Op:
    unit = _unit(x, oneslike_op(x))
    return rsqrt_op((x / unit) ** 2 + unit**-2) / unit


def _atan2_derivative(g: Op, angle: Op, y: Op, x: Op) -> list[Op]:
    """It is 0 at the origin, as in PyTorch."""
    y, x = (node.astype(widened(angle.dtype)) for node in (y, x))
    unit = _unit(y, x)
    y, x = y / unit, x / unit
    squares = y * y + x * x
    squares = where_op(squares, squares, oneslike_op(squares))
    return [g * (x / squares / unit), -(g * (y / squares / unit))]


AsinOp = row("AsinOp", ir.asin, _times(lambda x: rsqrt_op((1 - x) * (1 + x))), "Asin")
AcosOp = row("AcosOp", ir.acos, _times(lambda x: -rsqrt_op((1 - x) * (1 + x))), "Acos")
AtanOp = row("AtanOp", ir.atan, _times(lambda x: 1 / (1 + x * x)), "Atan")
Atan2Op = row("Atan2Op", ir.atan2, _atan2_derivative)
AsinhOp = row("AsinhOp", ir.asinh, _times(_asinh_slope), "Asinh")
AcoshOp = row("AcoshOp", ir.acosh, _times(lambda x: rsqrt_op(x - 1) * rsqrt_op(x + 1)), "Acosh")
AtanhOp = row("AtanhOp", ir.atanh, _times(lambda x: 1 / ((1 - x) * (1 + x))), "Atanh")


def asin_op(node: Op, ctx: Ctx = None) -> Op:
    """The angle from -pi/2 to pi/2 that has this sine."""
    return AsinOp(node, ctx=ctx)


def acos_op(node: Op, ctx: Ctx = None) -> Op:
    """The angle from 0 to pi that has this cosine."""
    return AcosOp(node, ctx=ctx)


def atan_op(node: Op, ctx: Ctx = None) -> Op:
    """The angle from -pi/2 to pi/2 that has this tangent."""
    return AtanOp(node, ctx=ctx)


def atan2_op(y: Op, x: Op, ctx: Ctx = None) -> Op:
    """The angle of the point (x, y), from -pi to pi, under NumPy's broadcasting."""
    return Atan2Op(y, x, ctx=ctx)


def asinh_op(node: Op, ctx: Ctx = None) -> Op:
    """The inverse of the hyperbolic sine."""
    return AsinhOp(node, ctx=ctx)


def acosh_op(node: Op, ctx: Ctx = None) -> Op:
    """The inverse of the hyperbolic cosine, of values from 1 on."""
    return AcoshOp(node, ctx=ctx)


def atanh_op(node: Op, ctx: Ctx = None) -> Op:
    """The inverse of the hyperbolic tangent, of values from -1 to 1."""
    return AtanhOp(node, ctx=ctx)
