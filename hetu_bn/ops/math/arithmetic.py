"""Arithmetic between nodes, under NumPy broadcasting, and with constants."""

from collections.abc import Sequence

from hetu_bn.core.dtypes import DType, as_dtype, floating, promote
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.kernels.ir import Expr, arithmetic_type, maximum, minimum, select
from hetu_bn.ops.base.arguments import bad_argument, number
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.base.constants import as_node, is_integral
from hetu_bn.ops.elementwise import row


def _scale_shift(x: Expr, scale: float, shift: float) -> Expr:
    scaled = x * x.number(scale)
    return scaled + x.number(shift) if shift else scaled  # adding 0 would lose the sign of -0


def _signed(dtypes: Sequence[DType]) -> DType:
    """No boolean holds the difference of two masks."""
    return floating(dtype) if (dtype := promote(dtypes)).kind == "b" else dtype


def _where(condition: Expr, a: Expr, b: Expr) -> Expr:
    dtype = arithmetic_type(promote([as_dtype(a.dtype), as_dtype(b.dtype)]).name)
    return select(condition, a.astype(dtype), b.astype(dtype))


def _where_derivative(g: Op, y: Op, cond: Op, a: Op, b: Op) -> list[Op | None]:
    zeros = zeroslike_op(g)
    return [None, where_op(cond, g, zeros), where_op(cond, zeros, g)]


def _divide_derivative(g: Op, y: Op, a: Op, b: Op) -> list[Op]:
    scaled = g / b
    return [scaled, -(scaled * y)]


def _choice_derivative(g: Op, a_loses: Op, b_loses: Op, tie: Op) -> list[Op]:
    """Each side of a tie gets half, as in PyTorch."""
    share, zeros = where_op(tie, g * 0.5, g), zeroslike_op(g)
    return [where_op(a_loses, zeros, share), where_op(b_loses, zeros, share)]


AddOp = row("AddOp", lambda a, b: a + b, lambda g, y, a, b: [g, g], "Add", result_type=promote)
MinusOp = row("MinusOp", lambda a, b: a - b, lambda g, y, a, b: [g, -g], "Sub", result_type=_signed)
MulOp = row(
    "MulOp", lambda a, b: a * b, lambda g, y, a, b: [g * b, g * a], "Mul", result_type=promote
)
DivOp = row("DivOp", lambda a, b: a / b, _divide_derivative, "Div")
MaximumOp = row(
    "MaximumOp",
    maximum,
    lambda g, y, a, b: _choice_derivative(g, a < b, b < a, a == b),
    "Max",
    result_type=promote,
)
MinimumOp = row(
    "MinimumOp",
    minimum,
    lambda g, y, a, b: _choice_derivative(g, a > b, b > a, a == b),
    "Min",
    result_type=promote,
)
WhereOp = row(
    "WhereOp", _where, _where_derivative, result_type=lambda t: promote(t[1:]), converts=False
)
ScaleShiftOp = row("ScaleShiftOp", _scale_shift, lambda g, y, x, scale, shift: g * scale)
# Not a product with the inverse: 41 * (1 / 41) is below 1, and would round down to 0.
DivByConstOp = row(
    "DivByConstOp", lambda x, divisor: x / x.number(divisor), lambda g, y, x, divisor: g / divisor
)
DivConstOp = row(
    "DivConstOp",
    lambda x, numerator: x.number(numerator) / x,
    lambda g, y, x, numerator: -(g * y / x),
)


def add_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A + B, under NumPy's broadcasting."""
    return AddOp(node_A, node_B, ctx=ctx)


def minus_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A - B, under NumPy's broadcasting."""
    return MinusOp(node_A, node_B, ctx=ctx)


def mul_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A * B for each element, under NumPy's broadcasting."""
    return MulOp(node_A, node_B, ctx=ctx)


def div_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A / B, under NumPy's broadcasting. Integers give float32."""
    return DivOp(node_A, node_B, ctx=ctx)


def sum_op(node_list: Sequence[Op], ctx: Ctx = None) -> Op:
    """The sum of several nodes, element by element, under NumPy's broadcasting."""
    nodes = as_nodes(node_list, "node_list")
    if not nodes:
        raise bad_argument("node_list", "a list of one node or more", node_list)
    total = nodes[0]
    for node in nodes[1:]:
        total = add_op(total, node, ctx)
    return total


def where_op(cond: Op, node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A where `cond` is true or not 0, and B elsewhere. The three nodes broadcast together."""
    return WhereOp(cond, node_A, node_B, ctx=ctx)


def addbyconst_op(node: Op, const_val: float, ctx: Ctx = None) -> Op:
    """`node + const_val`, for a number."""
    if is_integral(node, const_val):
        return add_op(node, as_node(const_val, node, ctx), ctx)
    return ScaleShiftOp(node, scale=1.0, shift=number("const_val", const_val), ctx=ctx)


def mul_byconst_op(node_A: Op, const_val: float, ctx: Ctx = None) -> Op:
    """`node_A * const_val`, for a number."""
    if is_integral(node_A, const_val):
        return mul_op(node_A, as_node(const_val, node_A, ctx), ctx)
    return ScaleShiftOp(node_A, scale=number("const_val", const_val), shift=0.0, ctx=ctx)


def minus_byconst_op(node: Op, const_val: float, ctx: Ctx = None) -> Op:
    """`const_val - node`, for a number. Note which side the node is on."""
    if is_integral(node, const_val):
        return minus_op(as_node(const_val, node, ctx), node, ctx)
    return ScaleShiftOp(node, scale=-1.0, shift=number("const_val", const_val), ctx=ctx)


def div_const_op(const_val: float, node_A: Op, ctx: Ctx = None) -> Op:
    """`const_val / node_A`, for a number."""
    return DivConstOp(node_A, numerator=number("const_val", const_val), ctx=ctx)


def opposite_op(node: Op, ctx: Ctx = None) -> Op:
    """`-node`. An unsigned integer wraps around."""
    if is_integral(node):
        return minus_byconst_op(node, 0, ctx)
    return ScaleShiftOp(node, scale=-1.0, shift=0.0, ctx=ctx)
