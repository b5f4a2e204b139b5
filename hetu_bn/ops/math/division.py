"""Quotients that are whole, and what they leave over. An integer divided by 0 gives 0 for both."""

from collections.abc import Callable

from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import FLOATS, Expr, select
from hetu_bn.ops.elementwise import a_number, row


def _towards_zero(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, and a remainder with the sign of a."""
    if a.dtype in FLOATS:
        exact = a / b
        return select(exact < 0, -ir.floor(-exact), ir.floor(exact)), ir.fmod(a, b)
    # A CPU traps on a divisor of 0, and on the lowest integer divided by -1.
    usable = (b > 0) | (b < -1) if a.dtype.startswith("int") else b > 0
    divisor = select(usable, b, 1)
    quotient = a // divisor
    return select(usable, quotient, a * b), a - quotient * divisor


def _downwards(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient, and a remainder with the sign of b."""
    quotient, rest = _towards_zero(a, b)
    differs = rest.ne(0) & ((rest < 0) ^ (b < 0))
    remainder = select(differs, rest + b, rest)
    if a.dtype not in FLOATS:
        return select(differs, quotient - 1, quotient), remainder
    # a / b may round up to a whole number that is too large: 1 // 0.1 is 9.
    near = (a - rest) / b - differs.astype(a.dtype)
    whole = select(near - ir.floor(near) > 0.5, ir.floor(near) + 1, ir.floor(near))
    quotient = select(b.eq(0), a / b, select(near.eq(0), a / b * 0, whole))
    return quotient, select(rest.eq(0), select(b < 0, -abs(rest), abs(rest)), remainder)


def _rest_derivative(quotient: Callable[[Op, Op], Op]) -> Callable[..., list[Op]]:
    return lambda g, y, a, b: [g, -(g * quotient(a, b))]


FloorDivideOp = row("FloorDivideOp", lambda a, b: _downwards(a, b)[0], result_type=a_number)
TruncDivideOp = row("TruncDivideOp", lambda a, b: _towards_zero(a, b)[0], result_type=a_number)
RemainderOp = row(
    "RemainderOp",
    lambda a, b: _downwards(a, b)[1],
    _rest_derivative(FloorDivideOp),
    result_type=a_number,
)
FmodOp = row(
    "FmodOp",
    lambda a, b: _towards_zero(a, b)[1],
    _rest_derivative(TruncDivideOp),
    result_type=a_number,
)
