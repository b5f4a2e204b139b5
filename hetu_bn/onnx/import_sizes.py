"""The arithmetic that exporters do on shapes. It is done while loading, on numbers and Sizes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, Array
from hetu_bn.graph.sizes import ARITHMETIC, LOGIC, Size, formula, truncated
from hetu_bn.onnx.reader import SMALL, Call, known, type_of


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, Size) or isinstance(b, Size):
        return truncated(formula("Div", a, b))
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: Any, b: Any) -> Any:
    is_exact = isinstance(a, int) and isinstance(b, int) and b >= 0
    return pow(a, b, 2**64) if is_exact else truncated(formula("Pow", a, b))


def _where(condition: Any, a: Any, b: Any) -> Any:
    return (
        formula("Where", condition, a, b) if isinstance(condition, Size) else a if condition else b
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {**ARITHMETIC, **LOGIC, "Where": _where}
_ON_INTEGERS = {**_FUNCTIONS, "Div": _quotient, "Pow": _power}


def folded(kind: str, call: Call) -> Array | None:
    """The result of arithmetic on small constants and shapes. None leaves the node to its rule."""
    if kind not in (*_FUNCTIONS, "ReduceProd") or not call.is_foldable():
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
    size = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    if size > SMALL or call.get("fmod"):
        return None
    function = (_ON_INTEGERS if dtype.kind in "iu" else _FUNCTIONS)[kind]
    try:
        result = np.frompyfunc(function, len(arrays), 1)(*(a.astype(object) for a in arrays))
    except (ArithmeticError, ValueError):  # where a kernel gives infinity or NaN
        return None
    return known(result, np.dtype(bool) if kind in LOGIC else dtype)
