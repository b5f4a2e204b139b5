"""ONNX's arithmetic, activations, matrix products and reductions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.dtypes import FLOAT64, FLOATS
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import axis_index, axis_indices
from hetu_bn.onnx.import_shapes import flattened, foldable, reshaped
from hetu_bn.onnx.reader import Call, Value, as_type, require, shape_of, sizes_of
from hetu_bn.ops import unary
from hetu_bn.ops.arithmetic import opposite_op, sum_op, where_op
from hetu_bn.ops.losses import log_softmax_op, softmax_op
from hetu_bn.ops.matmul import batch_matmul_op, linear_op, matmul_op
from hetu_bn.ops.reduction import reduce_mean_op, reduce_sum_op
from hetu_bn.ops.reshaping import array_reshape_op, transpose_op

Rule = Callable[[Call], Value]


def _float(call: Call) -> Op:
    x = call.node()
    require(x.dtype in FLOATS, f"{x.dtype} is not supported, only floats")
    return x


def _unary(function: Callable[[Op], Op]) -> Rule:
    return lambda call: function(_float(call))


def _binary(function: Callable[[Any, Any], Any]) -> Rule:
    def rule(call: Call) -> Value:
        if not foldable(call):
            result: Op = function(call.node(0), call.node(1))
            return result
        a, b = call.array(0), call.array(1)
        free = object in (a.dtype, b.dtype)
        require(function is operator.mul or not free, "free sizes can only be multiplied")
        return np.asarray(function(a, b), object if free else a.dtype)

    return rule


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, Op) and a.dtype not in FLOATS:
        return as_type(as_type(a, FLOAT64) / b, a.dtype)  # the cast rounds towards 0, as ONNX does
    return a / b


def _power(call: Call) -> Op:
    require(call.is_known(1) and call.array(1).size == 1, "the exponent must be one constant")
    exponent, y = call.array(1), _float(call)
    if exponent.ndim and (missing := exponent.ndim - len(shape_of(y))) > 0:
        y = reshaped(y, [1] * missing + sizes_of(y))
    return unary.power_op(y, float(exponent.item()))


def _clip(call: Call) -> Op:
    x = call.node()
    if x.dtype in FLOATS and all(call.is_known(i) for i in (1, 2) if call.has(i)):
        low, high = call.number("min", 1, -math.inf), call.number("max", 2, math.inf)
        return unary.clamp_op(x, min=min(low, high), max=high)
    for index, side in [(1, 1), (2, -1)]:
        if call.has(index):
            limit = call.node(index)
            excess = (as_type(limit, FLOAT64) - x) * side
            x = where_op(unary.WithinOp(excess, low=math.ulp(0), high=math.inf), limit, x)
    return x


def _gelu(call: Call) -> Op:
    x, form = _float(call), call.get("approximate", "none")
    require(form in ("none", "tanh"), f"approximate is {form!r}")
    if form == "none":
        return unary.gelu_op(x)
    return x * 0.5 * (1 + unary.tanh_op((x + 0.044715 * x**3) * math.sqrt(2 / math.pi)))


def _hard_sigmoid(x: Op, alpha: float, beta: float) -> Op:
    return unary.clamp_op(x * alpha + beta, min=0, max=1)


def _softmax(function: Callable[[Op], Op]) -> Rule:
    def rule(call: Call) -> Op:
        x, old = _float(call), call.scope.opset < 13
        rank = len(shape_of(x))
        axis = axis_index(call.get("axis", 1 if old else -1), rank)
        if axis == rank - 1:
            return function(x)
        if old:  # over this axis and all that follow it
            return reshaped(function(flattened(x, axis)), sizes_of(x))
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return transpose_op(function(transpose_op(x, swap)), swap)

    return rule


def _product(a: Op, b: Op, flip_a: bool = False, flip_b: bool = False) -> Op:
    """NumPy's matmul, in which a vector is a row on the left and a column on the right."""
    row, column = len(shape_of(a)) == 1, len(shape_of(b)) == 1
    a = reshaped(a, [1, *sizes_of(a)]) if row else a
    b = reshaped(b, [*sizes_of(b), 1]) if column else b
    multiply = matmul_op if len(shape_of(a)) == len(shape_of(b)) == 2 else batch_matmul_op
    y = multiply(a, b, flip_a and not row, flip_b)
    if not row and not column:
        return y
    *batch, rows, columns = sizes_of(y)
    return reshaped(y, [*batch, *([] if row else [rows]), *([] if column else [columns])])


def _gemm(call: Call) -> Op:
    a, b, *addend = call.nodes()
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)
    flips = call.get("transA", 0), call.get("transB", 0)
    require(a.dtype in FLOATS or alpha == beta == 1, "integers cannot be scaled")
    require(len(shape_of(b)) == 2, "B must be a matrix")
    a = a if alpha == 1 else a * alpha
    if not addend or not beta:
        return _product(a, b, *flips)
    c = addend[0] if beta == 1 else addend[0] * beta
    return linear_op(a, b, c, *flips) if len(shape_of(a)) == 2 else _product(a, b, *flips) + c


def _reduce(function: Callable[..., Op]) -> Rule:
    def rule(call: Call) -> Op:
        x, axes, keep = call.node(), call.integers("axes", 1), call.get("keepdims", 1)
        rank = len(shape_of(x))
        if (call.get("noop_with_empty_axes", 0) and not axes) or not rank:
            return x
        reduced = axis_indices(axes or range(rank), rank)
        y = as_type(function(x, reduced, bool(keep)), x.dtype)
        return y if keep or len(reduced) < rank else array_reshape_op(y, ())

    return rule


RULES: dict[str, Rule] = {
    "Abs": _unary(unary.abs_op),
    "Add": _binary(operator.add),
    "Clip": _clip,
    "Div": _binary(_divide),
    "Exp": _unary(unary.exp_op),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "HardSigmoid": lambda c: _hard_sigmoid(_float(c), c.get("alpha", 0.2), c.get("beta", 0.5)),
    "HardSwish": _unary(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "LeakyRelu": lambda call: unary.leaky_relu_op(_float(call), call.get("alpha", 0.01)),
    "Log": _unary(unary.LogOp),
    "LogSoftmax": _softmax(log_softmax_op),
    "MatMul": lambda call: _product(call.node(0), call.node(1)),
    "Mul": _binary(operator.mul),
    "Neg": _unary(opposite_op),
    "Pow": _power,
    "ReduceMean": _reduce(reduce_mean_op),
    "ReduceSum": _reduce(reduce_sum_op),
    "Relu": _unary(unary.relu_op),
    "Sigmoid": _unary(unary.sigmoid_op),
    "Softmax": _softmax(softmax_op),
    "Sqrt": _unary(unary.sqrt_op),
    "Sub": _binary(operator.sub),
    "Sum": lambda call: sum_op(call.nodes()),
    "Tanh": _unary(unary.tanh_op),
    "Where": lambda call: where_op(call.node(0), call.node(1), call.node(2)),
}
