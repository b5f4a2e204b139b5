"""ONNX's arithmetic, comparisons, activations, matrix products and reductions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOAT64, FLOATS, widened
from hetu_bn.core.shapes import axis_index
from hetu_bn.graph.node import Op
from hetu_bn.onnx.reader import Call
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.math import functions as arithmetic
from hetu_bn.ops.math import trigonometry, unary
from hetu_bn.ops.math.arithmetic import MaximumOp, MinimumOp, sum_op, where_op
from hetu_bn.ops.math.division import FmodOp, RemainderOp, TruncDivideOp
from hetu_bn.ops.math.einsum import einsum
from hetu_bn.ops.math.functions import product, reduced_axes
from hetu_bn.ops.math.matmul import linear_op
from hetu_bn.ops.nn import activations
from hetu_bn.ops.nn.convolution import ConvolutionLayer
from hetu_bn.ops.nn.losses import log_softmax_op, softmax_op
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import as_type, flattened, rank_of, reshaped, sizes_of

Rule = Callable[[Call], Op]


def _float(call: Call) -> Op:
    x = call.node()
    require(x.dtype in FLOATS, f"{x.dtype} is not supported, only floats")
    return x


def _unary(function: Callable[[Op], Op]) -> Rule:
    return lambda call: function(_float(call))


def _plain(function: Callable[..., Op]) -> Rule:
    return lambda call: function(*call.nodes())


def _add(call: Call) -> Op:
    """A convolution takes a bias that is added to it, or no batch norm could be folded into it."""
    for conv, bias in call.nodes(), call.nodes()[::-1]:
        if (
            isinstance(conv, ConvolutionLayer)
            and "bias" not in conv.roles
            and conv.ndim
            and bias.ndim
        ):
            channels, ones = (conv.shape or ())[1], (1,) * (conv.ndim - 2)
            if channels and bias.shape in ((channels, *ones), (1, channels, *ones)):
                settings = {**conv.attributes, "roles": (*conv.roles, "bias")}
                if call.scope.readers[call.inputs[conv is not call.node()]] == 1:
                    return type(conv)(*conv.inputs, bias.reshape(-1), **settings)
    return call.node(0) + call.node(1)


def _divide(a: Op, b: Op) -> Op:
    return a / b if a.dtype in FLOATS else TruncDivideOp(a, b)


def _power(call: Call) -> Op:
    x = call.node()
    if not call.is_fixed(1) or call.array(1).size != 1:
        return arithmetic.power(x, call.node(1))
    exponent = call.array(1)
    if exponent.ndim and (missing := exponent.ndim - rank_of(x)) > 0:
        x = shapes.unsqueezed(x, range(missing))
    return arithmetic.power(x, (float if exponent.dtype in FLOATS else int)(exponent.item()))


def _clip(call: Call) -> Op:
    x = call.node()
    if x.dtype not in FLOATS or not all(call.is_fixed(i) for i in (1, 2) if call.has(i)):
        return arithmetic.clip(x, call.optional(1), call.optional(2))
    low, high = call.number("min", 1, -math.inf), call.number("max", 2, math.inf)
    return arithmetic.clip(x, low, high)


def _hard_sigmoid(call: Call) -> Op:
    line = _float(call) * call.get("alpha", 0.2) + call.get("beta", 0.5)
    return unary.clamp_op(line, min=0, max=1)


def _selu(call: Call) -> Op:
    alpha, gamma = call.get("alpha", 1.6732632423543772), call.get("gamma", 1.0507009873554805)
    return arithmetic.elu(_float(call), alpha, gamma)


def _celu(call: Call) -> Op:
    alpha = call.get("alpha", 1.0)
    return arithmetic.elu(_float(call), alpha, 1, 1 / alpha)


def _swish(call: Call) -> Op:
    x, alpha = _float(call), call.get("alpha", 1.0)
    return activations.silu_op(x) if alpha == 1 else x * unary.sigmoid_op(x * alpha)


def _thresholded_relu(call: Call) -> Op:
    x = _float(call)
    return where_op(x > call.get("alpha", 1.0), x, zeroslike_op(x))


def _is_inf(call: Call) -> Op:
    x = call.node()
    signs = [(1, call.get("detect_positive", 1)), (-1, call.get("detect_negative", 1))]
    high, low = (x == (sign * math.inf if counts else math.nan) for sign, counts in signs)
    return high | low


def _softmax(function: Callable[..., Op]) -> Rule:
    def rule(call: Call) -> Op:
        x, old = _float(call), call.scope.opset < 13
        axis = axis_index(call.get("axis", 1 if old else -1), rank_of(x))
        if old and axis != rank_of(x) - 1:  # over this axis and all that follow it
            return reshaped(function(flattened(x, axis)), sizes_of(x))
        return function(x, axis=axis - rank_of(x))

    return rule


def _gemm(call: Call) -> Op:
    a, b, *addend = call.nodes()
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)
    flips = call.get("transA", 0), call.get("transB", 0)
    require(a.dtype in FLOATS or alpha == beta == 1, "integers cannot be scaled")
    require(rank_of(b) == 2, "B must be a matrix")
    a = a if alpha == 1 else a * alpha
    if not addend or not beta:
        return product(a, b, *flips)
    c = addend[0] if beta == 1 else addend[0] * beta
    return linear_op(a, b, c, *flips) if rank_of(a) == 2 else product(a, b, *flips) + c


def _reduce(function: Callable[[Op, Sequence[int], bool], Op]) -> Rule:
    def rule(call: Call) -> Op:
        x, axes, keep = call.node(), call.integers("axes", 1), bool(call.get("keepdims", 1))
        none = call.get("noop_with_empty_axes", 0) and not axes
        return as_type(function(x, () if none else reduced_axes(x, axes), keep), x.dtype)

    return rule


def _exact(x: Op) -> Op:
    return as_type(x, widened(x.dtype) if x.dtype in FLOATS else FLOAT64)


def _mean(x: Op, axes: Sequence[int], keepdims: bool) -> Op:
    if x.dtype in FLOATS:
        return _exact(x).mean(axes, keepdims)
    total, count = x.sum(axes, keepdims), math.prod(sizes_of(x)[axis] for axis in axes)
    return TruncDivideOp(total, shapes.scalar(count, total.dtype))


def _arg_extreme(largest: bool) -> Rule:
    def rule(call: Call) -> Op:
        x, axis, keep = call.node(), call.get("axis", 0), bool(call.get("keepdims", 1))
        if not call.get("select_last_index", 0):
            return arithmetic.arg_extreme(x, axis, keep, largest)
        index = arithmetic.arg_extreme(shapes.flipped(x, [axis]), axis, keep, largest)
        return shapes.scalar(sizes_of(x)[axis] - 1, index.dtype) - index

    return rule


def _cumulative_sum(call: Call) -> Op:
    x, (axis,) = call.node(), call.integers("axis", 1)
    mirrored = [axis] if call.get("reverse", 0) else []
    y = as_type(shapes.flipped(x, mirrored).cumsum(axis), x.dtype)
    return shapes.flipped(arithmetic.shifted(y, axis, bool(call.get("exclusive", 0))), mirrored)


def _variadic(function: Any) -> Rule:
    return lambda call: functools.reduce(function, call.nodes())


RULES: dict[str, Rule] = {
    "Abs": _plain(abs),
    "Acos": _unary(trigonometry.acos_op),
    "Acosh": _unary(trigonometry.acosh_op),
    "Add": _add,
    "And": _plain(operator.and_),
    "ArgMax": _arg_extreme(largest=True),
    "ArgMin": _arg_extreme(largest=False),
    "Asin": _unary(trigonometry.asin_op),
    "Asinh": _unary(trigonometry.asinh_op),
    "Atan": _unary(trigonometry.atan_op),
    "Atanh": _unary(trigonometry.atanh_op),
    "Ceil": _unary(arithmetic.ceil),
    "Celu": _celu,
    "Clip": _clip,
    "Cos": _unary(unary.CosOp),
    "CumSum": _cumulative_sum,
    "Div": _plain(_divide),
    "Einsum": lambda call: einsum(call.get("equation"), *call.nodes()),
    "Elu": lambda call: arithmetic.elu(_float(call), call.get("alpha", 1.0)),
    "Equal": _plain(operator.eq),
    "Erf": _unary(unary.ErfOp),
    "Exp": _unary(unary.exp_op),
    "Floor": _unary(unary.FloorOp),
    "Gelu": lambda call: arithmetic.gelu(_float(call), call.get("approximate", "none")),
    "Gemm": _gemm,
    "Greater": _plain(operator.gt),
    "GreaterOrEqual": _plain(operator.ge),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _unary(activations.hardswish_op),
    "IsInf": _is_inf,
    "IsNaN": _plain(lambda x: x != x),
    "LeakyRelu": lambda call: unary.leaky_relu_op(_float(call), call.get("alpha", 0.01)),
    "Less": _plain(operator.lt),
    "LessOrEqual": _plain(operator.le),
    "Log": _unary(unary.LogOp),
    "LogSoftmax": _softmax(log_softmax_op),
    "MatMul": _plain(product),
    "Max": _variadic(MaximumOp),
    "Mean": lambda call: sum_op(call.nodes()) / len(call.inputs),
    "Min": _variadic(MinimumOp),
    "Mish": _unary(activations.mish_op),
    "Mod": lambda call: (FmodOp if call.get("fmod", 0) else RemainderOp)(*call.nodes()),
    "Mul": _plain(operator.mul),
    "Neg": _plain(operator.neg),
    "Not": _plain(operator.invert),
    "Or": _plain(operator.or_),
    "PRelu": lambda call: activations.PreluOp(_float(call), call.node(1)),
    "Pow": _power,
    "Reciprocal": _unary(lambda x: 1 / x),
    "ReduceL1": _reduce(lambda x, axes, keep: arithmetic.norm(x, 1, axes, keep)),
    "ReduceL2": _reduce(lambda x, axes, keep: arithmetic.norm(x, 2, axes, keep)),
    "ReduceLogSum": _reduce(lambda x, axes, keep: unary.LogOp(_exact(x).sum(axes, keep))),
    "ReduceLogSumExp": _reduce(lambda x, axes, keep: arithmetic.log_sum_exp(_exact(x), axes, keep)),
    "ReduceMax": _reduce(Op.max),
    "ReduceMean": _reduce(_mean),
    "ReduceMin": _reduce(Op.min),
    "ReduceProd": _reduce(arithmetic.multiplied),
    "ReduceSum": _reduce(Op.sum),
    "ReduceSumSquare": _reduce(
        lambda x, axes, keep: (_exact(x) ** 2 if x.dtype in FLOATS else x * x).sum(axes, keep)
    ),
    "Relu": _plain(unary.relu_op),
    "Round": _unary(arithmetic.rint),
    "Selu": _selu,
    "Sigmoid": _unary(unary.sigmoid_op),
    "Sign": _plain(unary.SignOp),
    "Sin": _unary(unary.SinOp),
    "Softmax": _softmax(softmax_op),
    "Softplus": _unary(activations.softplus_op),
    "Softsign": _unary(lambda x: x / (unary.abs_op(x) + 1)),
    "Sqrt": _unary(unary.sqrt_op),
    "Sub": _plain(operator.sub),
    "Sum": lambda call: sum_op(call.nodes()),
    "Swish": _swish,
    "Tanh": _unary(unary.tanh_op),
    "ThresholdedRelu": _thresholded_relu,
    "Where": _plain(where_op),
    "Xor": _plain(operator.ne),
}
