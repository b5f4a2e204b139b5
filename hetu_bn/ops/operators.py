"""What Python's operators build, and the few ops that autodiff needs."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.dtypes import FLOATS, as_numbers, floating
from hetu_bn.graph.node import Op, builders
from hetu_bn.ops import arithmetic, basic, comparison
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.ops.matmul import batch_matmul_op
from hetu_bn.ops.reduction import broadcastto_op
from hetu_bn.ops.unary import PowOp, power_op


def as_node(value: Any, beside: Op, exact: bool = False) -> Op:
    """A constant takes the node's float type. If `exact`, it keeps its own beside integers."""
    if isinstance(value, Op):
        return value
    try:
        array = as_numbers(value)
        keeps = exact and beside.dtype not in FLOATS
        with np.errstate(over="ignore"):
            return basic.ConstantOp(
                value=array.astype(array.dtype if keeps else floating(beside.dtype))
            )
    except ValueError:
        raise bad_argument("an operand", "a node, number or array", value, True) from None


def _operator(
    on_nodes: Callable[[Op, Op], Op],
    number_on_right: Callable[[Op, float], Op] | None = None,
    number_on_left: Callable[[Op, float], Op] | None = None,
) -> Callable[[Any, Any], Op]:
    def build(left: Any, right: Any) -> Op:
        if number_on_right and isinstance(right, numbers.Real):
            return number_on_right(left, float(right))
        if number_on_left and isinstance(left, numbers.Real):
            return number_on_left(right, float(left))
        return on_nodes(as_node(left, right), as_node(right, left))

    return build


def _relation(kind: Callable[[Op, Op], Op]) -> Callable[[Any, Any], Op]:
    return lambda a, b: kind(as_node(a, b, exact=True), as_node(b, a, exact=True))


def _seed(output: Op, given: Any) -> Op:
    if given is None:
        return basic.oneslike_op(output)
    return broadcastto_op(as_node(given, output), output)


builders.update(
    {
        "+": _operator(arithmetic.add_op, arithmetic.addbyconst_op, arithmetic.addbyconst_op),
        "-": _operator(
            arithmetic.minus_op,
            lambda node, number: arithmetic.addbyconst_op(node, -number),
            arithmetic.minus_byconst_op,
        ),
        "*": _operator(arithmetic.mul_op, arithmetic.mul_byconst_op, arithmetic.mul_byconst_op),
        "/": _operator(
            arithmetic.div_op,
            lambda node, number: arithmetic.DivByConstOp(node, divisor=number),
            lambda node, number: arithmetic.div_const_op(number, node),
        ),
        "@": _operator(batch_matmul_op),
        "**": _operator(PowOp, power_op),
        "==": _relation(comparison.EqualOp),
        "!=": _relation(comparison.NotEqualOp),
        "<": _relation(comparison.LessOp),
        "<=": _relation(comparison.LessEqualOp),
        "&": _relation(comparison.AndOp),
        "|": _relation(comparison.OrOp),
        "~": comparison.NotOp,
        "seed": _seed,
        "zeros": basic.zeroslike_op,
        "cast": basic.cast_op,
        "identity": basic.IdentityOp,
    }
)
