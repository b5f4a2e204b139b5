"""The arithmetic that exporters do on shapes. It is done while loading, on numbers and Sizes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.dtypes import FLOAT32, FLOAT64, Array
from hetu_bn.graph.sizes import Size, formula
from hetu_bn.onnx.reader import SMALL, Call, known, type_of


def _each(operation: str) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(functools.partial(formula, operation), terms)


def _less(a: Any, b: Any) -> Any:
    return formula("Less", a, b)


def truncated(x: Any) -> Any:
    """A number or a Size, rounded towards 0."""
    return formula("Where", _less(x, 0), 0 - formula("Floor", 0 - x), formula("Floor", x))


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, Size) or isinstance(b, Size):
        return truncated(formula("Div", a, b))
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return (
        formula("Where", condition, a, b) if isinstance(condition, Size) else a if condition else b
    )


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _each(name) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")},
    "Neg": lambda x: x * -1,
    "Abs": lambda x: formula("Max", x, x * -1),
    "Floor": lambda x: formula("Floor", x),
    "Ceil": lambda x: 0 - formula("Floor", 0 - x),
    "Sqrt": lambda x: formula("Pow", x, 0.5),
    "Reciprocal": lambda x: formula("Div", 1, x),
    "Mod": lambda a, b: a - a // b * b,
    "Where": _where,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "Equal": _each("Equal"),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "And": _each("Min"),
    "Or": _each("Max"),
    "Not": lambda x: 1 - x,
}


def folded(kind: str, call: Call) -> Array | None:
    """The result of arithmetic on small constants and shapes. None leaves the node to its rule."""
    if kind not in (*_ARITHMETIC, *_LOGIC, "ReduceProd") or not call.is_foldable():
        return None
    arrays = call.values()
    dtype = type_of(arrays[-1 if kind == "Where" else 0])
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
        return None
    if dtype.kind not in "iub" and dtype not in (FLOAT32, FLOAT64):
        return None
    if kind == "ReduceProd":
        if arrays[0].ndim != 1 or call.get("noop_with_empty_axes", 0):
            return None
        call.ignore("axes")
        product = math.prod(arrays[0].tolist())
        return known([product] if call.get("keepdims", 1) else product, dtype)
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > SMALL or call.get(
        "fmod"
    ):
        return None
    function = _quotient if kind == "Div" and dtype.kind in "iu" else (_ARITHMETIC | _LOGIC)[kind]
    try:
        result = np.frompyfunc(function, len(arrays), 1)(*(a.astype(object) for a in arrays))
    except (ArithmeticError, ValueError):  # where a kernel gives infinity or NaN
        return None
    return known(result, np.dtype(bool) if kind in _LOGIC else dtype)
