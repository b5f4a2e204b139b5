"""PyTorch's symbolic sizes, which are SymPy expressions, as our Sizes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from hetu_bn.convert.model import require
from hetu_bn.graph.sizes import formula


def _folding(operation: str) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(functools.partial(formula, operation), terms)


def _floor(x: Any) -> Any:
    return formula("Floor", x)


def _less(a: Any, b: Any) -> Any:
    return formula("Less", a, b)


# By the expression's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _folding(name) for name in ("Add", "Mul", "Max", "Min")},
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], _folding("Pow")),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], _folding("Div")),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a - a // b * b),
    **dict.fromkeys(["ToFloat", "Identity"], lambda x: x),
    **dict.fromkeys(["floor", "FloorToInt"], _floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], lambda x: 0 - _floor(0 - x)),
    "TruncToInt": lambda x: formula("Where", _less(x, 0), 0 - _floor(0 - x), _floor(x)),
    "OpaqueUnaryFn_sqrt": lambda x: formula("Pow", x, 0.5),
    "Equality": _folding("Equal"),
    "Unequality": lambda a, b: 1 - formula("Equal", a, b),
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: 1 - _less(b, a),
    "GreaterThan": lambda a, b: 1 - _less(a, b),
    "And": _folding("Min"),
    "Or": _folding("Max"),
    "Not": lambda x: 1 - x,
}


def as_size(x: Any, symbols: Mapping[Any, Any]) -> Any:
    """An expression as a Size or a number, given those of its symbols. Anything else stays."""
    if not isinstance(x, sympy.Basic):
        return x
    if x.is_Number:
        return int(x) if x.is_Integer else float(x)
    if x.is_Symbol:
        require(x in symbols, "a size or a number depends on the values in a tensor")
        return symbols[x]
    require(type(x).__name__ in _FUNCTIONS, f"the size {x} cannot be computed")
    return _FUNCTIONS[type(x).__name__](*(as_size(term, symbols) for term in x.args))
