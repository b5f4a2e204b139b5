"""Elementwise ops in ONNX: by the name in their row, or else by spelling out their expression."""

import math

import numpy as np

from hetu_bn.core.dtypes import as_dtype
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate
from hetu_bn.kernels.ir import Expr, Level
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.elementwise import ElementwiseOp

# The others have their own name, capitalised.
_NAMES = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal", "select": "Where"}
_WITH_ATTRIBUTES: dict[str, tuple[str, dict[str, int | str]]] = {
    "fmod": ("Mod", {"fmod": 1}),
    "shl": ("BitShift", {"direction": "LEFT"}),
    "shr": ("BitShift", {"direction": "RIGHT"}),
}


def elementwise(w: Writer, node: ElementwiseOp) -> str:
    if node.onnx is not None:
        return w.emit(node.onnx, *w.operands(node))
    loads = [ir.load(index, source.dtype.name) for index, source in enumerate(node.inputs)]
    (result,) = node.describe(loads, node.dtype.name, 1)
    names = {load: w.names[source] for load, source in zip(loads, node.inputs, strict=True)}
    return _spell(w, result.astype(node.dtype.name), names)


def _in_onnx_terms(node: Expr) -> Expr | None:
    """What stands for an operation that ONNX lacks."""
    x = node.args[0] if node.args else node
    match node.op:
        case "ne":
            return ~x.eq(node.args[1])
        case "fma":
            return x * node.args[1] + node.args[2]
        case "erfc":
            return 1 - ir.erf(x)
        case "expm1":
            return _near_zero(x, ir.exp(x) - 1, 0.5)
        case "log1p":
            return _near_zero(x, ir.log(x + 1), -0.5)
        case "atan2":
            return _angle(*node.args)
        case "shl" if node.dtype != "uint64":
            return (x.astype("uint64") << node.args[1].astype("uint64")).astype(node.dtype)
        case "shr" if node.dtype != "uint64":
            sign = 0 - (x < 0).astype(node.dtype)
            shifted = (x ^ sign).astype("uint64") >> node.args[1].astype("uint64")
            return shifted.astype(node.dtype) ^ sign
    return None


def _angle(y: Expr, x: Expr) -> Expr:
    """atan2, from the angle in the first quadrant. The reciprocal tells the sign of a zero."""
    first = ir.atan(ir.select(abs(y).eq(abs(x)), y.ne(0).astype(y.dtype), abs(y / x)))
    upper = ir.select(x + 1 / x < 0, math.pi - first, first)
    return ir.select(y + 1 / y < 0, -upper, upper)


def _near_zero(x: Expr, rounded: Expr, curvature: float) -> Expr:
    """Near 0, where adding 1 would round x away, the start of the function's series."""
    return ir.select(
        abs(x) < (3e-3 if x.dtype == "float32" else 5e-6), x + x * x * curvature, rounded
    )


def _spell(w: Writer, root: Expr, names: dict[Expr, str]) -> str:
    def is_number(node: Expr) -> bool:
        return node.level == Level.UNIFORM

    for node in ir.walk([root], is_number, known=names):
        args, dtype = [names.get(arg, "") for arg in node.args], as_dtype(node.dtype)
        if is_number(node):
            with np.errstate(over="ignore"):
                names[node] = w.constant(evaluate([node], [])[0], dtype)
        elif (other := _in_onnx_terms(node)) is not None:
            names[node] = _spell(w, other, names)
        elif node.op in _WITH_ATTRIBUTES:
            op_type, attributes = _WITH_ATTRIBUTES[node.op]
            names[node] = w.emit(op_type, *args, **attributes)
        elif node.op in ("and", "or", "xor") and node.dtype != "bool":
            names[node] = w.emit(f"Bitwise{node.op.capitalize()}", *args)
        elif node.op == "cast":
            names[node] = w.cast(args[0], as_dtype(node.args[0].dtype), dtype)
        else:
            names[node] = w.emit(_NAMES.get(node.op, node.op.capitalize()), *args)
    return names[root]
