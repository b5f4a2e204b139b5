"""Checks on the plain (not node) arguments of ops."""

import math
import numbers
import operator
import sys
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from hetu_bn.core.errors import GraphError, GraphTypeError
from hetu_bn.graph.origin import current_origin


def bad_argument(name: str, expected: str, value: object, wrong_type: bool = False) -> GraphError:
    """The error for an argument that is not as `expected`. It quotes the user's line."""
    kind = GraphTypeError if wrong_type else GraphError
    return kind(f"{name} must be {expected}, got {value!r}\n  {current_origin()}")


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """The argument as a float from `low` to `high`. NaN is refused."""
    if not isinstance(value, (float, numbers.Real)):  # the second test alone is slow
        raise bad_argument(name, "a number", value, wrong_type=True)
    if not low <= float(value) <= high:
        raise bad_argument(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def amount(name: str, value: Any, high: float = sys.float_info.max) -> float:
    """The argument as a finite float from 0 to `high`."""
    return number(name, value, 0, high)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The argument, which must be one of these words."""
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise bad_argument(name, f"{', '.join(others)} or {last}", value)
    return value


def integer(name: str, value: Any, low: float = -math.inf) -> int:
    """The argument as an int that is `low` or more."""
    try:
        result = operator.index(value)
    except TypeError:
        raise bad_argument(name, "an integer", value, wrong_type=True) from None
    if result < low:
        raise bad_argument(name, f"{low} or more", value)
    return result


def flag(name: str, value: Any) -> bool:
    """The argument as a bool. 0 and 1 also pass."""
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise bad_argument(name, "True or False", value, wrong_type=True)
    return bool(value)


def integers(name: str, values: Any, low: float = -math.inf) -> tuple[int, ...]:
    """One integer or several, each `low` or more, as a tuple."""
    items = values if isinstance(values, Iterable) else [values]
    return tuple(integer(name, value, low) for value in items)


def pair(name: str, value: Any, low: int) -> tuple[int, int]:
    """One integer for both height and width, or one for each."""
    values = integers(name, value, low)
    if len(values) not in (1, 2):
        raise bad_argument(name, "an integer or a pair", value)
    return values[0], values[-1]


def require(condition: object, problem: str) -> None:
    """Raises a ValueError unless the condition holds. An importer lists them all at its end."""
    if not condition:
        raise ValueError(problem)
