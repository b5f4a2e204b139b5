"""Typed scalar expressions: the language that kernels are described in.

A kernel runs over a space of elements. Some of its axes are reduced, and each position on the
others is a channel. An expression is uniform, has one value per channel, or one per element.
A reduction turns elements into a channel's value, which later expressions may use in turn:

    top = reduce("max", x)
    softmax = exp(x - top) / reduce("add", exp(x - top))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from enum import IntEnum
from typing import Any

HALVES = ("float16", "bfloat16")  # storage formats: only casts take them
FLOATS = ("float32", "float64")


class Level(IntEnum):
    UNIFORM = 0
    CHANNEL = 1
    ELEMENT = 2


def size_of(dtype: str) -> int:
    return 1 if dtype.endswith(("bool", "int8")) else int(dtype[-2:]) // 8


def arithmetic_type(dtype: str) -> str:
    """The type in which values that are stored as `dtype` are computed."""
    return "float32" if dtype in HALVES else "uint8" if dtype == "bool" else dtype


def real_type(dtype: str) -> str:
    """float64 for itself and for integers that float32 would round, and else float32."""
    return "float64" if dtype.endswith(("64", "int32")) else "float32"


def _binary(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(op, b, a) if reflected else apply(op, a, b)


class Expr:
    """An immutable node. A Python number beside one takes its type; nothing else converts."""

    __slots__ = ("op", "dtype", "args", "data", "level", "depth")

    def __init__(
        self,
        op: str,
        dtype: str,
        args: tuple[Expr, ...] = (),
        data: Any = None,
        level: Level | None = None,
    ) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data
        self.level: Level = level or max([a.level for a in args], default=Level.UNIFORM)
        # How many reductions, one after the other, have to end before this is known.
        self.depth: int = max([a.depth for a in args], default=0) + (op == "reduce")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")  # of integers, as in C
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return self ^ True

    def astype(self, dtype: str) -> Expr:
        if dtype == self.dtype:
            return self
        if (self.dtype in HALVES or dtype in HALVES) and "float32" not in (self.dtype, dtype):
            return self.astype("float32").astype(dtype)
        if self.op == "cast" and self.dtype == "bfloat16" and _is_bfloat16(self.args[0]):
            return self.args[0]  # as after a ReLU: rounding it again would only cost time
        if dtype == "bool":
            return self.ne(0)
        if self.dtype in FLOATS and "int" in dtype:
            return _truncated(self, dtype)
        return Expr("cast", dtype, (self,))

    def bitcast(self, dtype: str) -> Expr:
        return Expr("bitcast", dtype, (self,))

    @property
    def real(self) -> Expr:
        """In the precision that suits it: float64 stays, and all else becomes float32."""
        return self if self.dtype == "float64" else self.astype("float32")

    @property
    def wide(self) -> Expr:
        return self.astype("float64")

    def number(self, value: float) -> Expr:
        """A `number` of this type."""
        return number(value, self.dtype)


Operand = Expr | float


def constant(value: float, dtype: str) -> Expr:
    """A number that is part of the kernel's code. For an unsigned type it wraps around."""
    if dtype.startswith("uint"):
        value = int(value) % 2 ** (8 * size_of(dtype))
    kind = float if dtype in FLOATS else int
    return Expr("constant", dtype, data=kind(value))


def parameter(value: float) -> Expr:
    """A float64 that the kernel is given when it runs, so that another value compiles nothing."""
    return Expr("parameter", "float64", data=float(value))


def number(value: float, dtype: str) -> Expr:
    """A `parameter` in this type. A 64-bit integer comes in halves, which float64 holds exactly."""
    if dtype not in ("int64", "uint64"):
        return parameter(value).astype(dtype)
    high, low = (parameter(half).astype("int64") for half in divmod(int(value), 2**32))
    return (high * 2**32 + low).astype(dtype)


def load(operand: int, dtype: str, level: Level = Level.ELEMENT) -> Expr:
    """At the level of a channel, it reads position 0 of the reduced axes."""
    return Expr("load", dtype, data=operand, level=level)


def apply(op: str, *operands: Operand) -> Expr:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in operands)
    if dtype in HALVES or any(x.dtype != dtype for x in args):
        raise TypeError(f"{op} cannot take {', '.join(x.dtype for x in args)}")
    return Expr(op, "bool" if op in ("lt", "le", "eq", "ne") else dtype, args)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    choice = apply("select", then, otherwise)
    return Expr("select", choice.dtype, (condition.astype("bool"), *choice.args))


def _function(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *operands)


# The costly ones, which a kernel would rather not compute twice.
_DIRECT = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow")
INVERSES = ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
TRANSCENDENTAL = (*_DIRECT, *INVERSES)
exp, expm1, log, log1p, tanh, erf, erfc, sin, cos, power = map(_function, _DIRECT)
asin, acos, atan, atan2, asinh, acosh, atanh = map(_function, INVERSES)
sqrt, floor, fma, fmod = map(_function, ("sqrt", "floor", "fma", "fmod"))


def maximum(a: Expr, b: Operand) -> Expr:
    """NaN if either is."""
    return select((a > b) | a.ne(a), a, b) if a.dtype in FLOATS else select(a > b, a, b)


def minimum(a: Expr, b: Operand) -> Expr:
    return select((a < b) | a.ne(a), a, b) if a.dtype in FLOATS else select(a < b, a, b)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def _is_bfloat16(x: Expr, depth: int = 6) -> bool:
    """Whether this float32 is sure to hold only values that bfloat16 has."""
    if x.op == "select":
        return depth > 0 and all(_is_bfloat16(choice, depth - 1) for choice in x.args[1:])
    if x.op == "constant":
        return x.data in range(-256, 257)
    return x.op == "cast" and x.args[0].dtype == "bfloat16"


def _truncated(x: Expr, dtype: str) -> Expr:
    """What does not fit goes as on x86: by way of a signed integer, whose lowest value it gets."""
    through = "int64" if dtype in ("uint32", "int64", "uint64") else "int32"
    limit = 2.0 ** (8 * size_of(through) - 1)
    if dtype == "uint64":
        x = select(x >= limit, x - 2 * limit, x)
    return Expr("cast", through, (select(abs(x) < limit, x, -limit),)).astype(dtype)


COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": Expr.__add__,
    "mul": Expr.__mul__,
    "max": maximum,
    "min": minimum,
}


def reduce(kind: str, x: Expr) -> Expr:
    """`kind` is a key of COMBINE. The order in which elements combine is left open."""
    return Expr("reduce", x.dtype, (x,), kind, Level.CHANNEL)


def total(x: Expr) -> Expr:
    """The sum, in float64."""
    return reduce("add", x.wide)


def sum_of_squares(x: Expr) -> Expr:
    """In float64, where the square of no float32 overflows."""
    wide = x.wide
    return total(wide * wide)


def identity(reduction: Expr) -> Expr:
    """What a reduction of no elements gives."""
    dtype, bits = reduction.dtype, 8 * size_of(reduction.dtype)
    low: float = -math.inf if dtype in FLOATS else 0 if dtype[0] == "u" else -(2 ** (bits - 1))
    high = math.inf if dtype in FLOATS else low + 2**bits - 1
    return constant({"add": 0, "mul": 1, "max": low, "min": high}[reduction.data], dtype)


def first(x: Expr) -> Expr:
    """The value at a channel's first element, where loads give 0 if it has none."""
    copies: dict[Expr, Expr] = {}
    for node in walk([x], lambda node: node.level < Level.ELEMENT):
        if node.level == Level.ELEMENT:
            args = tuple(copies.get(arg, arg) for arg in node.args)
            copies[node] = Expr(node.op, node.dtype, args, node.data, Level.CHANNEL)
    return copies.get(x, x)


def walk(
    roots: Iterable[Expr],
    stop: Callable[[Expr], bool] | None = None,
    known: Container[Expr] = (),
) -> list[Expr]:
    """Arguments before their users. What `stop` picks is not entered, nor `known` listed."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, entered = stack.pop()
        if node in order or node in known:
            continue
        if entered or not node.args or (stop and stop(node)):
            order[node] = None
        else:
            stack += [(node, True), *[(arg, False) for arg in node.args[::-1]]]
    return list(order)
