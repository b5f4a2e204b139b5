"""Numbers and arrays beside a node, and the types that they take there."""

import numbers
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS, INT64, DType, as_numbers, floating, limits, widened
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument, number
from hetu_bn.ops.base.basic import ConstantOp, FillOp, cast_op


def is_integral(*operands: object) -> bool:
    """Whether each is an integer or a truth value, or a node of such."""
    return all(
        bool(x.dtypes) and x.dtype not in FLOATS
        if isinstance(x, Op)
        else isinstance(x, numbers.Integral | np.bool_)
        for x in operands
    )


def held(name: str, value: Any, dtype: DType) -> int:
    """A number as an int. It is an error unless this integer type holds it."""
    low, high = limits(dtype)
    if not low <= value <= high or value != int(value):
        expected = f"an integer from {low} to {high} beside {dtype}, or the node must be cast"
        raise bad_argument(name, expected, value)
    return int(value)


def as_node(value: Any, beside: Op, ctx: Ctx = None) -> Op:
    """A constant takes a float node's type. Beside integers only a Python int does, as in NumPy."""
    if isinstance(value, Op):
        return value
    if isinstance(value, int) and not isinstance(value, bool) and is_integral(beside):
        dtype = INT64 if beside.dtype.kind == "b" else beside.dtype
        value = np.array(held("an operand", value, dtype), dtype)
    try:
        array = as_numbers(value)
    except ValueError:
        raise bad_argument("an operand", "a node, number or array", value, True) from None
    dtype = array.dtype.newbyteorder("=")
    if beside.dtype in FLOATS:
        dtype = beside.dtype
    elif dtype in FLOATS:
        dtype = widened(dtype)
    with np.errstate(over="ignore"):
        return ConstantOp(value=array.astype(dtype), ctx=ctx)


def filled_like(node: Op, name: str, value: Any) -> Op:
    """A number in the node's shape. It has the node's type, or float32 beside integers."""
    if is_integral(node, value):
        dtype = np.result_type(node.dtype, as_node(value, node).dtype)
        return FillOp(cast_op(node, dtype), value=int(value))
    return FillOp(cast_op(node, floating(node.dtype)), value=number(name, value))
