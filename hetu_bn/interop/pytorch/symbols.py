"""PyTorch's symbolic sizes, which are SymPy expressions, as our Sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy

from hetu_bn.graph.sizes import ARITHMETIC, LOGIC, truncated
from hetu_bn.ops.base.arguments import require

# By the expression's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: ARITHMETIC[name] for name in ("Add", "Mul", "Max", "Min")},
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], ARITHMETIC["Pow"]),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], ARITHMETIC["Div"]),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b),
    **dict.fromkeys(["Mod", "PythonMod"], ARITHMETIC["Mod"]),
    **dict.fromkeys(["ToFloat", "Identity"], lambda x: x),
    **dict.fromkeys(["floor", "FloorToInt"], ARITHMETIC["Floor"]),
    **dict.fromkeys(["ceiling", "CeilToInt"], ARITHMETIC["Ceil"]),
    "TruncToInt": truncated,
    "OpaqueUnaryFn_sqrt": ARITHMETIC["Sqrt"],
    "Equality": LOGIC["Equal"],
    "Unequality": lambda a, b: 1 - LOGIC["Equal"](a, b),
    "StrictLessThan": LOGIC["Less"],
    "StrictGreaterThan": LOGIC["Greater"],
    "LessThan": LOGIC["LessOrEqual"],
    "GreaterThan": LOGIC["GreaterOrEqual"],
    **{name: LOGIC[name] for name in ("And", "Or", "Not")},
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
