"""Activations and other functions of one value."""

import math

from hetu_bn.core.dtypes import limits, promote
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, select
from hetu_bn.ops.base.arguments import number
from hetu_bn.ops.base.basic import cast_op, oneslike_op, zeroslike_op
from hetu_bn.ops.base.constants import as_node, is_integral
from hetu_bn.ops.elementwise import ElementwiseOp, row
from hetu_bn.ops.math.arithmetic import MaximumOp, MinimumOp, mul_op, where_op

_INVERSE_ROOT_2PI = 1 / math.sqrt(2 * math.pi)


def _rectify(x: Expr, slope: float) -> Expr:
    return select(x <= 0, x * x.number(slope) if slope else 0, x)


def _normal_cdf(x: Expr) -> Expr:
    return ir.erfc(x * -math.sqrt(0.5)) * 0.5


def _gelu_curvature(x: Op) -> Op:
    return (2 - x * x) * exp_op(x * x * -0.5) * _INVERSE_ROOT_2PI


def _power(x: Expr, p: float) -> Expr:
    if p in (0.5, -0.5):
        return ir.sqrt(x) if p > 0 else 1 / ir.sqrt(x)
    if p not in (-2, -1, 1, 2, 3, 4):
        return ir.power(x, x.number(p))
    base = x if p > 0 else 1 / x
    return math.prod([base] * (abs(int(p)) - 1), start=base)


def _pow_derivative(g: Op, y: Op, base: Op, exponent: Op) -> list[Op]:
    """At a base of 0 the formulas would multiply 0 by infinity."""
    at_zero = base == 0
    lowered = where_op(at_zero & (exponent == 0), zeroslike_op(y), exponent - oneslike_op(y))
    logarithm = LogOp(where_op(at_zero & (exponent >= 0), oneslike_op(y), base))
    return [g * exponent * PowOp(base, lowered), g * y * logarithm]


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _clamp(x: Expr, low: float, high: float) -> Expr:
    x = select(x < (floor := x.number(low)), floor, x)
    return select(x > (ceiling := x.number(high)), ceiling, x)


# The gradient reads the output, which has the input's sign: the input need not be kept.
ReluOp = row("ReluOp", _rectify, lambda g, y, x, slope: ReluGradientOp(y, g, slope=slope), "Relu")
LeakyReluOp: type[ElementwiseOp] = row(
    "LeakyReluOp",
    _rectify,
    lambda g, y, x, slope: ReluGradientOp(y if slope >= 0 else x, g, slope=slope),
    inverse=lambda y, slope: (LeakyReluOp(y, slope=1 / slope), slope) if slope > 0 else None,
)
ReluGradientOp: type[ElementwiseOp] = row(
    "ReluGradientOp",
    lambda y, g, slope: select(y > 0, g, g * g.number(slope) if slope else 0),
    lambda u, _, y, g, slope: [None, ReluGradientOp(y, u, slope=slope)],
)
SigmoidOp = row(
    "SigmoidOp", lambda x: 1 / (1 + ir.exp(-x)), lambda g, y, x: g * (y * (1 - y)), "Sigmoid"
)
TanhOp = row("TanhOp", ir.tanh, lambda g, y, x: g * (1 - y * y), "Tanh")
GeluOp = row("GeluOp", lambda x: x * _normal_cdf(x), lambda g, y, x: GeluGradientOp(x, g), "Gelu")
GeluGradientOp: type[ElementwiseOp] = row(
    "GeluGradientOp",
    lambda x, g: g * (_normal_cdf(x) + x * ir.exp(x * x * -0.5) * _INVERSE_ROOT_2PI),
    lambda u, _, x, g: [u * g * _gelu_curvature(x), GeluGradientOp(x, u)],
)
ExpOp = row("ExpOp", ir.exp, lambda g, y, x: g * y, "Exp")
LogOp = row("LogOp", ir.log, lambda g, y, x: g / x, "Log")
Expm1Op = row("Expm1Op", ir.expm1, lambda g, y, x: g * ExpOp(x))
Log1pOp = row("Log1pOp", ir.log1p, lambda g, y, x: g / (x + 1))
SqrtOp = row("SqrtOp", ir.sqrt, lambda g, y, x: g * (0.5 / y), "Sqrt")
PowerOp = row("PowerOp", _power, lambda g, y, x, p: g * (power_op(x, p - 1) * p) if p else None)
PowOp = row("PowOp", ir.power, _pow_derivative, "Pow")
SignOp = row("SignOp", _sign, None, "Sign", result_type=promote)
FloorOp = row("FloorOp", ir.floor, None, "Floor")
ErfOp = row("ErfOp", ir.erf, lambda g, y, x: g * (exp_op(-x * x) * (2 / math.sqrt(math.pi))), "Erf")
SinOp: type[ElementwiseOp] = row("SinOp", ir.sin, lambda g, y, x: g * CosOp(x), "Sin")
CosOp: type[ElementwiseOp] = row("CosOp", ir.cos, lambda g, y, x: -g * SinOp(x), "Cos")
AbsOp = row("AbsOp", abs, lambda g, y, x: g * SignOp(x), "Abs", result_type=promote)
WithinOp = row("WithinOp", lambda x, low, high: (x >= x.number(low)) & (x <= x.number(high)))
ClampOp = row(
    "ClampOp", _clamp, lambda g, y, x, **ends: where_op(WithinOp(x, **ends), g, zeroslike_op(g))
)


def relu_op(node: Op, ctx: Ctx = None) -> Op:
    """max(x, 0). The slope at 0 is 0, and NaN stays NaN."""
    return clamp_op(node, min=0, ctx=ctx) if is_integral(node) else ReluOp(node, slope=0.0, ctx=ctx)


def leaky_relu_op(node: Op, alpha: float, ctx: Ctx = None) -> Op:
    """x where it is positive, and `alpha * x` elsewhere."""
    return LeakyReluOp(node, slope=number("alpha", alpha), ctx=ctx)


def sigmoid_op(node: Op, ctx: Ctx = None) -> Op:
    """1 / (1 + exp(-x)), which lies between 0 and 1."""
    return SigmoidOp(node, ctx=ctx)


def tanh_op(node: Op, ctx: Ctx = None) -> Op:
    """The hyperbolic tangent, which lies between -1 and 1."""
    return TanhOp(node, ctx=ctx)


def gelu_op(node: Op, ctx: Ctx = None) -> Op:
    """x times the standard normal distribution function of x: the exact GELU, with erf."""
    return GeluOp(node, ctx=ctx)


def exp_op(node: Op, ctx: Ctx = None) -> Op:
    """e to the power of each element."""
    return ExpOp(node, ctx=ctx)


def log_op(input: Op, eps: float | None = None, ctx: Ctx = None) -> Op:
    """The natural logarithm: -inf at 0, and NaN below. Given `eps`, that of max(input, eps)."""
    if eps is not None:
        input = clamp_op(input, min=number("eps", eps, low=0), ctx=ctx)
    return LogOp(input, ctx=ctx)


def sqrt_op(node: Op, ctx: Ctx = None) -> Op:
    """The square root of each element."""
    return SqrtOp(node, ctx=ctx)


def rsqrt_op(node: Op, ctx: Ctx = None) -> Op:
    """1 / sqrt(x)."""
    return PowerOp(node, p=-0.5, ctx=ctx)


def power_op(node: Op, p: float, ctx: Ctx = None) -> Op:
    """Each element to the power of the number `p`, as `node ** p` gives.

    Integers stay integers if `p` is an int of 0 or more.
    """
    if not is_integral(node, p) or p < 0:
        return PowerOp(node, p=number("p", p), ctx=ctx)
    base = cast_op(node, promote([node.dtype, as_node(p, node).dtype]), ctx)
    result = base if p else oneslike_op(base, ctx)
    for bit in f"{int(p):b}"[1:]:  # by squaring
        result = mul_op(result, result, ctx)
        result = mul_op(result, base, ctx) if bit == "1" else result
    return result


def abs_op(node: Op, ctx: Ctx = None) -> Op:
    """The absolute value. The slope at 0 is 0."""
    return AbsOp(node, ctx=ctx)


def clamp_op(
    node_A: Op, *, min: float | None = None, max: float | None = None, ctx: Ctx = None
) -> Op:
    """Limits each element to the numbers `min` and `max`. The slope at a limit itself is 1.

    Integers stay integers if the limits are ints.
    """
    low = -math.inf if min is None else number("min", min)
    high = math.inf if max is None else number("max", max, low=low)
    finite = [end for end in (min, max) if end is not None and math.isfinite(end)]
    if not is_integral(node_A, *finite) or low == math.inf or high == -math.inf:
        return ClampOp(node_A, low=low, high=high, ctx=ctx)
    lowest, highest = limits(node_A.dtype)
    if min is not None and min > lowest:
        node_A = MaximumOp(node_A, as_node(min, node_A, ctx), ctx=ctx)
    if max is not None and max < highest:
        node_A = MinimumOp(node_A, as_node(max, node_A, ctx), ctx=ctx)
    return node_A
