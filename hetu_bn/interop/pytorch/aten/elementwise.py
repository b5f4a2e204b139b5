"""ATen's elementwise ops."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS
from hetu_bn.graph.node import Op
from hetu_bn.interop.hetu.ops import floor_op
from hetu_bn.interop.pytorch.aten.rules import Rule, in_float32, scaled
from hetu_bn.ops.base.basic import oneslike_op, stop_gradient_op, zeroslike_op
from hetu_bn.ops.math import comparison, division, trigonometry, unary
from hetu_bn.ops.math import functions as arithmetic
from hetu_bn.ops.math.arithmetic import MaximumOp, MinimumOp, where_op
from hetu_bn.ops.math.functions import clip
from hetu_bn.ops.nn import activations
from hetu_bn.ops.shape.functions import scalar


def _nodes(function: Callable[..., Op]) -> Rule:
    """For a function that takes no numbers."""

    def rule(*operands: Any) -> Op:
        dtype = next(x.dtype for x in operands if isinstance(x, Op))
        return function(*(scalar(x, dtype) for x in operands))

    return rule


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    return _nodes(division.FloorDivideOp if rounding == "floor" else division.TruncDivideOp)(a, b)


def _clamp(x: Op, low: Any, high: Any, shares_ties: bool) -> Op:
    """At a limit, x gets the whole gradient. If it `shares_ties`, half, or none at a number."""
    if x.dtype not in FLOATS:
        return clip(x, low, high)
    has_two_nodes = isinstance(low, Op) and isinstance(high, Op)
    if not shares_ties:
        low = where_op(low == high, stop_gradient_op(low), low) if has_two_nodes else low
        return clip(x, low, high)
    if not isinstance(low, Op) and not isinstance(high, Op):
        return _flat_at_limits(x, low, high)
    y = x if low is None else MaximumOp(x, scalar(low, x.dtype))
    y = y if high is None else MinimumOp(y, scalar(high, x.dtype))
    return where_op(low == high, clip(x, low, high), y) if has_two_nodes else y


def _flat_at_limits(x: Op, low: Any, high: Any) -> Op:
    """x within two numbers or None, with a slope of 0 at them."""
    floor, ceiling = -math.inf if low is None else low, math.inf if high is None else high
    return where_op((x > floor) & (x < ceiling), x, stop_gradient_op(clip(x, low, high)))


def _times_log(x: Op, y: Op, log: Callable[[Op], Op]) -> Op:
    """x * log(y), which is 0 where x is, unless y is NaN."""
    is_void = (x == 0) & (y == y) & ~(abs(log(y)) < math.inf)
    return where_op(is_void, zeroslike_op(x), x * log(where_op(is_void, oneslike_op(y), y)))


def _sinc(x: Op) -> Op:
    angle = where_op(x == 0, oneslike_op(x), x) * math.pi
    return where_op(x == 0, oneslike_op(x), unary.SinOp(angle) / angle)


def _hardtanh(x: Op, low: float, high: float) -> Op:
    if (low, high) == (0, 6):
        return activations.relu6_op(x)
    return _flat_at_limits(x, low, high)


def _gelu(x: Op, approximate: str) -> Any:
    rule = in_float32(arithmetic.gelu) if approximate == "tanh" else arithmetic.gelu
    return rule(x, approximate)


def _softplus(x: Op, beta: float, threshold: float) -> Op:
    y = activations.softplus_op(scaled(x, beta))
    y = scaled(y, 1 / beta)
    return y if threshold == 20 else where_op(x * beta > threshold, x, y)


def _nan_to_num(x: Op, nan: Any, high: Any, low: Any) -> Op:
    if x.dtype not in FLOATS:
        return x
    largest = float(np.finfo(x.dtype).max)
    for mask, value, default in (
        (x != x, nan, 0),
        (x == math.inf, high, largest),
        (x == -math.inf, low, -largest),
    ):
        x = where_op(mask, scalar(default if value is None else value, x.dtype), x)
    return x


RULES: dict[str, Rule] = {
    "add": lambda a, b, alpha=1: a + scaled(b, alpha),
    "sub subtract": lambda a, b, alpha=1: a - scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
    "mul multiply": operator.mul,
    "div divide true_divide": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _nodes(division.RemainderOp),
    "fmod": _nodes(division.FmodOp),
    "pow": lambda a, b: arithmetic.power(a, b) if isinstance(a, Op) else a**b,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "lerp": in_float32(lambda a, b, weight: a + (b - a) * weight),
    "addcmul": in_float32(lambda x, a, b, factor: x + scaled(a * b, factor)),
    "addcdiv": in_float32(lambda x, a, b, factor: x + scaled(a / b, factor)),
    "neg": operator.neg,
    "abs": abs,
    "sign sgn": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "floor": floor_op,
    "ceil": arithmetic.ceil,
    "trunc": arithmetic.trunc,
    "round.default": arithmetic.rint,
    "sqrt": unary.sqrt_op,
    "rsqrt": unary.rsqrt_op,
    "exp": unary.exp_op,
    "exp2": lambda x: 2**x,
    "expm1": unary.Expm1Op,
    "log": unary.LogOp,
    "log1p": unary.Log1pOp,
    "log2": lambda x: unary.LogOp(x) / math.log(2),
    "log10": lambda x: unary.LogOp(x) / math.log(10),
    "sin": unary.SinOp,
    "cos": unary.CosOp,
    "tan": in_float32(lambda x: unary.SinOp(x) / unary.CosOp(x)),
    "sinc": in_float32(_sinc),
    "asin arcsin": trigonometry.asin_op,
    "acos arccos": trigonometry.acos_op,
    "atan arctan": trigonometry.atan_op,
    "atan2 arctan2": trigonometry.atan2_op,
    "asinh arcsinh": trigonometry.asinh_op,
    "acosh arccosh": trigonometry.acosh_op,
    "atanh arctanh": trigonometry.atanh_op,
    "xlogy": in_float32(_nodes(lambda x, y: _times_log(x, y, unary.LogOp))),
    "special_xlog1py": in_float32(_nodes(lambda x, y: _times_log(x, y, unary.Log1pOp))),
    "erf": unary.ErfOp,
    "maximum max.other": _nodes(MaximumOp),
    "minimum min.other": _nodes(MinimumOp),
    "clamp clip": _clamp,
    "clamp_min": lambda x, low, shares_ties: _clamp(x, low, None, shares_ties),
    "clamp_max": lambda x, high, shares_ties: _clamp(x, None, high, shares_ties),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "isnan": lambda x: x != x,
    "isinf": lambda x: (x == math.inf) | (x == -math.inf),
    "isfinite": lambda x: (x < math.inf) & (x > -math.inf),
    "nan_to_num": _nan_to_num,
    "logical_and": comparison.AndOp,
    "logical_or": comparison.OrOp,
    "logical_xor": comparison.XorOp,
    "logical_not": comparison.NotOp,
    "bitwise_and __and__": operator.and_,
    "bitwise_or __or__": operator.or_,
    "bitwise_xor __xor__": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": operator.lshift,
    "bitwise_right_shift __rshift__": operator.rshift,
    "relu": unary.relu_op,
    "relu6": activations.relu6_op,
    "hardtanh": _hardtanh,
    "leaky_relu": unary.leaky_relu_op,
    "threshold": lambda x, limit, value: where_op(x <= limit, scalar(value, x.dtype), x),
    "sigmoid": unary.sigmoid_op,
    "log_sigmoid": lambda x: -activations.softplus_op(-x),
    "tanh": unary.tanh_op,
    "gelu": _gelu,
    "silu": activations.silu_op,
    "mish": activations.mish_op,
    "hardswish": activations.hardswish_op,
    "hardsigmoid": activations.hardsigmoid_op,
    "softplus": in_float32(_softplus),
    "elu": arithmetic.elu,
    "celu": lambda x, alpha: arithmetic.elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: arithmetic.elu(x, 1.6732632423543772, 1.0507009873554805),
}
