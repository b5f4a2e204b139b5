"""ATen's elementwise ops."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.convert import arithmetic
from hetu_bn.convert.arithmetic import clip
from hetu_bn.convert.model import require
from hetu_bn.convert.shapes import scalar
from hetu_bn.dtypes import FLOATS
from hetu_bn.graph.node import Op
from hetu_bn.ops import activations, unary
from hetu_bn.ops.arithmetic import MaximumOp, MinimumOp, where_op
from hetu_bn.ops.basic import stop_gradient_op
from hetu_bn.pytorch.aten.rules import Rule, scaled


def _nodes(function: Callable[..., Op]) -> Rule:
    """For a function that takes no numbers."""

    def rule(*operands: Any) -> Op:
        dtype = next(x.dtype for x in operands if isinstance(x, Op))
        return function(*(scalar(x, dtype) for x in operands))

    return rule


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    return _nodes(functools.partial(arithmetic.quotient, rounds_down=rounding == "floor"))(a, b)


def _bits(logic: Rule) -> Rule:
    def rule(*operands: Op) -> Any:
        require(operands[0].dtype == bool, "only truth values are supported")
        return logic(*operands)

    return rule


def _xor(a: Op, b: Op) -> Op:
    return a.astype(bool) != b.astype(bool)


def _hardtanh(x: Op, low: float, high: float) -> Op:
    if (low, high) == (0, 6):
        return activations.relu6_op(x)
    return where_op((x <= low) | (x >= high), stop_gradient_op(clip(x, low, high)), x)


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
    "remainder": _nodes(functools.partial(arithmetic.remainder, rounds_down=True)),
    "fmod": _nodes(functools.partial(arithmetic.remainder, rounds_down=False)),
    "pow": lambda a, b: arithmetic.power(a, b) if isinstance(a, Op) else a**b,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "addcmul": lambda x, a, b, factor: x + scaled(a * b, factor),
    "addcdiv": lambda x, a, b, factor: x + scaled(a / b, factor),
    "neg": arithmetic.negative,
    "abs": arithmetic.absolute,
    "sign sgn": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "floor": arithmetic.floor,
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
    "tan": lambda x: unary.SinOp(x) / unary.CosOp(x),
    "erf": unary.ErfOp,
    "maximum max.other": _nodes(MaximumOp),
    "minimum min.other": _nodes(MinimumOp),
    "clamp clip": clip,
    "clamp_min": lambda x, low: clip(x, low, None),
    "clamp_max": lambda x, high: clip(x, None, high),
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
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": _xor,
    "logical_not": operator.invert,
    "bitwise_and __and__": _bits(operator.and_),
    "bitwise_or __or__": _bits(operator.or_),
    "bitwise_xor __xor__": _bits(_xor),
    "bitwise_not": _bits(operator.invert),
    "relu": arithmetic.relu,
    "relu6": activations.relu6_op,
    "hardtanh": _hardtanh,
    "leaky_relu": unary.leaky_relu_op,
    "threshold": lambda x, limit, value: where_op(x <= limit, scalar(value, x.dtype), x),
    "sigmoid": unary.sigmoid_op,
    "log_sigmoid": lambda x: -activations.softplus_op(-x),
    "tanh": unary.tanh_op,
    "gelu": arithmetic.gelu,
    "silu": activations.silu_op,
    "mish": activations.mish_op,
    "hardswish": activations.hardswish_op,
    "hardsigmoid": activations.hardsigmoid_op,
    "softplus": _softplus,
    "elu": arithmetic.elu,
    "celu": lambda x, alpha: arithmetic.elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: arithmetic.elu(x, 1.6732632423543772, 1.0507009873554805),
}
