"""Numbers that follow from the lengths of free axes, and so are known once a run is planned."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import DType
from hetu_bn.graph.node import Op

# By the name of the ONNX op that does the same in float64. A truth value is 0 or 1.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": math.pow,
    "Floor": math.floor,
    "Max": max,
    "Min": min,
    "Equal": lambda a, b: int(a == b),
    "Less": lambda a, b: int(a < b),
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": lambda x: float(np.float32(x)),  # to float32, and back
}


def _operator(name: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    return lambda a, b: formula(name, b, a) if reflected else formula(name, a, b)


@dataclass(frozen=True, eq=False)
class Size:
    """The length of one free axis, or one of `OPERATIONS` on numbers and other Sizes."""

    operation: str = ""
    arguments: tuple[Any, ...] = ()
    node: Op | None = None  # without an operation: whose axis it is
    axis: int = 0
    dtype: DType = np.dtype(np.int64)  # of the tensor that holds it

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)

    def __floordiv__(self, other: Any) -> Any:
        return formula("Floor", formula("Div", self, other))

    def __rfloordiv__(self, other: Any) -> Any:
        return formula("Floor", formula("Div", other, self))


def formula(operation: str, *arguments: Any) -> Any:
    """The operation's result: a number if all arguments are numbers, and else a Size."""
    if any(isinstance(argument, Size) for argument in arguments):
        return Size(operation, arguments)
    return OPERATIONS[operation](*arguments)


def _each(operation: str) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(functools.partial(formula, operation), terms)


_less, _floor = functools.partial(formula, "Less"), functools.partial(formula, "Floor")


def truncated(x: Any) -> Any:
    """A number or a Size, rounded towards 0."""
    return formula("Where", _less(x, 0), 0 - _floor(0 - x), _floor(x))


# What importers compute on numbers and Sizes, in terms of `OPERATIONS`. Again by ONNX's names.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _each(name) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")},
    "Neg": lambda x: x * -1,
    "Abs": lambda x: formula("Max", x, x * -1),
    "Floor": _floor,
    "Ceil": lambda x: 0 - _floor(0 - x),
    "Sqrt": lambda x: formula("Pow", x, 0.5),
    "Reciprocal": lambda x: formula("Div", 1, x),
    "Mod": lambda a, b: a - a // b * b,
}
LOGIC: dict[str, Callable[..., Any]] = {
    "Equal": _each("Equal"),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "And": _each("Min"),
    "Or": _each("Max"),
    "Not": lambda x: 1 - x,
}


def terms(values: Iterable[Any]) -> list[Size]:
    """The Sizes among `values` and all that they are made of, each after its arguments."""
    order: dict[Size, None] = {}
    stack = [(value, False) for value in values]
    while stack:
        value, entered = stack.pop()
        if entered:
            order[value] = None
        elif isinstance(value, Size) and value not in order:
            stack += [(value, True), *((argument, False) for argument in value.arguments)]
    return list(order)


def evaluate(value: Any, lengths: Mapping[Size, int]) -> Any:
    """The number that `value` stands for, given the length of each axis that it mentions."""
    known: dict[Any, Any] = {**lengths}
    for term in terms([value]):
        if term.operation:
            known[term] = OPERATIONS[term.operation](*(known.get(x, x) for x in term.arguments))
    return known.get(value, value)
