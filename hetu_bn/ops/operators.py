"""What Python's operators build, and the few ops that autodiff needs."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, limits
from hetu_bn.graph.node import Op, builders
from hetu_bn.ops.base import basic
from hetu_bn.ops.base.constants import as_node, is_integral
from hetu_bn.ops.base.structure import IdentityOp
from hetu_bn.ops.math import arithmetic, comparison, division, integers
from hetu_bn.ops.math.matmul import batch_matmul_op
from hetu_bn.ops.math.reduction import broadcastto_op
from hetu_bn.ops.math.unary import PowOp, abs_op, power_op


def _operator(
    on_nodes: Callable[[Op, Op], Op],
    number_on_right: Callable[[Op, Any], Op] | None = None,
    number_on_left: Callable[[Op, Any], Op] | None = None,
) -> Callable[[Any, Any], Op]:
    def build(left: Any, right: Any) -> Op:
        if number_on_right and isinstance(right, numbers.Real):
            return number_on_right(left, right)
        if number_on_left and isinstance(left, numbers.Real):
            return number_on_left(right, left)
        operands = as_node(left, right), as_node(right, left)
        result = on_nodes(*operands)
        node, other = (left, right) if isinstance(left, Op) else (right, left)
        if isinstance(other, Op) or not is_integral(node) or is_integral(*operands):
            return result
        # A float64 array stays that only beside integers that float32 could round.
        is_wide = node.dtype.itemsize >= 4 and not isinstance(other, numbers.Real)
        return result.astype(FLOAT32) if result.dtype == FLOAT64 and not is_wide else result

    return build


def _minus_number(node: Op, number: Any) -> Op:
    if is_integral(node, number):  # its type may not hold the number's opposite
        return arithmetic.minus_op(node, as_node(number, node))
    return arithmetic.addbyconst_op(node, -float(number))


def _power(base: Op, exponent: Op) -> Op:
    is_exact = is_integral(base, exponent) and np.result_type(base.dtype, exponent.dtype) != FLOAT64
    return (integers.CheckedPowOp if is_exact else PowOp)(base, exponent)


def _logic(on_truth: Callable[..., Op], on_bits: Callable[..., Op]) -> Callable[..., Op]:
    """Integers have bits. A float counts as a truth value, as Hetu's masks are floats."""

    def build(*nodes: Op) -> Op:
        has_bits = is_integral(*nodes) and any(node.dtype.kind != "b" for node in nodes)
        return (on_bits if has_bits else on_truth)(*nodes)

    return build


def _compared(value: Any, beside: Any) -> Op:
    """A Python int beyond an integer type's range compares with it as infinity does."""
    if isinstance(value, int) and is_integral(beside):
        low, high = limits(beside.dtype)
        value = -math.inf if value < low else math.inf if value > high else value
    return as_node(value, beside)


def _on_nodes(kind: Callable[[Op, Op], Op]) -> Callable[[Any, Any], Op]:
    return lambda a, b: kind(as_node(a, b), as_node(b, a))


def _relation(kind: Callable[[Op, Op], Op]) -> Callable[[Any, Any], Op]:
    return lambda a, b: kind(_compared(a, b), _compared(b, a))


def _seed(output: Op, given: Any) -> Op:
    if given is None:
        return basic.oneslike_op(output)
    return broadcastto_op(as_node(given, output), output)


builders.update(
    {
        "+": _operator(arithmetic.add_op, arithmetic.addbyconst_op, arithmetic.addbyconst_op),
        "-": _operator(arithmetic.minus_op, _minus_number, arithmetic.minus_byconst_op),
        "*": _operator(arithmetic.mul_op, arithmetic.mul_byconst_op, arithmetic.mul_byconst_op),
        "/": _operator(
            arithmetic.div_op,
            lambda node, number: arithmetic.DivByConstOp(node, divisor=float(number)),
            lambda node, number: arithmetic.div_const_op(number, node),
        ),
        "//": _operator(division.FloorDivideOp),
        "%": _operator(division.RemainderOp),
        "@": _operator(batch_matmul_op),
        "**": _operator(_power, power_op),
        "==": _relation(comparison.EqualOp),
        "!=": _relation(comparison.NotEqualOp),
        "<": _relation(comparison.LessOp),
        "<=": _relation(comparison.LessEqualOp),
        "&": _on_nodes(_logic(comparison.AndOp, integers.BitwiseAndOp)),
        "|": _on_nodes(_logic(comparison.OrOp, integers.BitwiseOrOp)),
        "^": _on_nodes(_logic(comparison.XorOp, integers.BitwiseXorOp)),
        "~": _logic(comparison.NotOp, integers.BitwiseNotOp),
        "<<": _on_nodes(integers.LeftShiftOp),
        ">>": _on_nodes(integers.RightShiftOp),
        "negative": arithmetic.opposite_op,
        "abs": abs_op,
        "seed": _seed,
        "zeros": basic.zeroslike_op,
        "cast": basic.cast_op,
        "identity": IdentityOp,
    }
)
