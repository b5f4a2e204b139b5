"""What Python's operators build, and the few ops that autodiff needs."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from hetu_bn.dtypes import as_numbers, floating
from hetu_bn.graph.node import Op, builders
from hetu_bn.ops import arithmetic, basic
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.ops.matmul import batch_matmul_op
from hetu_bn.ops.reduction import broadcastto_op
from hetu_bn.ops.unary import LogOp, exp_op, power_op


def _as_node(value: Any, beside: Op) -> Op:
    if isinstance(value, Op):
        return value
    try:
        return basic.ConstantOp(value=as_numbers(value).astype(floating(beside.dtype)))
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
        return on_nodes(_as_node(left, right), _as_node(right, left))

    return build


def _seed(output: Op, given: Any) -> Op:
    if given is None:
        return basic.oneslike_op(output)
    return broadcastto_op(_as_node(given, output), output)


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
            lambda node, number: node * (1 / number if number else math.inf),
            lambda node, number: arithmetic.div_const_op(number, node),
        ),
        "@": _operator(batch_matmul_op),
        "**": _operator(lambda base, exponent: exp_op(LogOp(base) * exponent), power_op),
        "seed": _seed,
        "zeros": basic.zeroslike_op,
        "cast": basic.cast_op,
        "identity": basic.IdentityOp,
    }
)
