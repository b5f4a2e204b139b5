"""Comparisons and logic, whose results are boolean."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.elementwise import row


def _compare(relation: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Compares in a type that holds both sides, as NumPy does."""

    def expression(a: Expr, b: Expr) -> Expr:
        a, b = (x.real if "float" in x.dtype else x for x in (a, b))
        common = np.result_type(a.dtype, b.dtype).name
        if "float" in common and "int" in a.dtype and "int" in b.dtype:
            # No type holds uint64 and a signed one. If either is negative, their signs decide.
            by_signs = relation(*((x >= 0).astype("uint8") for x in (a, b)))
            both = (a >= 0) & (b >= 0)
            return both & relation(a.astype("uint64"), b.astype("uint64")) | ~both & by_signs
        return relation(a.astype(common), b.astype(common))

    return expression


_BOOLEAN: dict[str, Any] = {"result_type": lambda _: np.dtype(bool), "converts": False}

EqualOp = row("EqualOp", _compare(Expr.eq), **_BOOLEAN)
NotEqualOp = row("NotEqualOp", _compare(Expr.ne), **_BOOLEAN)
LessOp = row("LessOp", _compare(Expr.__lt__), **_BOOLEAN)
LessEqualOp = row("LessEqualOp", _compare(Expr.__le__), **_BOOLEAN)
AndOp = row("AndOp", lambda a, b: a.astype("bool") & b.astype("bool"), None, "And", **_BOOLEAN)
OrOp = row("OrOp", lambda a, b: a.astype("bool") | b.astype("bool"), None, "Or", **_BOOLEAN)
XorOp = row("XorOp", lambda a, b: a.astype("bool") ^ b.astype("bool"), None, "Xor", **_BOOLEAN)
NotOp = row("NotOp", lambda a: ~a.astype("bool"), None, "Not", **_BOOLEAN)
