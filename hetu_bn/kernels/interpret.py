"""Runs a kernel's description with NumPy, one whole array at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, Level


def _fma(a: Any, b: Any, c: Any) -> Any:
    return np.multiply(a, b, dtype=np.float64) + c


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: getattr(np, name) for name in ("add", "abs", "sqrt", "floor", "fmod")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ir.INVERSES},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
    **{"sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "fma": _fma, "select": np.where, "cast": lambda x: x},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift},
    # `power` takes a short cut for an exponent of 0.5, which is wrong at -inf and -0.
    "pow": np.float_power,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def evaluate(
    roots: Sequence[Expr],
    operands: Sequence[Any],
    shape: tuple[int, ...] = (),
    reduced: tuple[int, ...] = (),
) -> list[Any]:
    """The values of `roots`. `operands` are what loads read: they broadcast to `shape`."""
    order, values = ir.walk(roots), dict[Expr, Any]()
    last_user = {arg: node for node in order for arg in node.args if arg not in roots}
    for node in order:
        args = [values[arg] for arg in node.args]
        if node.op == "load":
            value = operands[node.data]
            if node.level == Level.CHANNEL:
                start = tuple(slice(1 if i in reduced else None) for i in range(value.ndim))
                value = value[start] if value.size else value.sum(reduced, keepdims=True)
        elif node.op == "reduce":
            terms, start = np.broadcast_to(args[0], shape), ir.identity(node).data
            reduction = _REDUCTIONS[node.data]
            value = reduction.reduce(terms, reduced, node.dtype, keepdims=True, initial=start)
        elif node.op == "bitcast":
            value = args[0].view(node.dtype)
        else:
            value = _FUNCTIONS[node.op](*args) if args else np.array(node.data, node.dtype)
        values[node] = np.asarray(value).astype(node.dtype, copy=False)
        for arg in node.args:
            if last_user.get(arg) is node:
                values.pop(arg, None)
    return [values[root] for root in roots]
