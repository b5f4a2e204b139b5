"""Ops whose arguments follow from free axes, in ONNX's ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size, terms
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.nn.resize import ResampleOp
from hetu_bn.ops.shape import sized
from hetu_bn.ops.shape.rearranging import RollOp, SplitOp, TileOp

_BOOL: DType = np.dtype(bool)


def _entries(w: Writer, node: sized.SizedOp, dtype: DType = INT64) -> list[str]:
    """Each of the node's sizes, as a vector of one."""
    models = dict(zip(node.axes, (node.inputs[i] for i in node.shape_inputs), strict=True))
    names: dict[Size, str] = {}
    for term in terms(node.sizes):
        args = [
            names[x] if isinstance(x, Size) else w.constant([x], FLOAT64) for x in term.arguments
        ]
        if term in models:
            name = w.cast(
                w.shape_of(models[term], start=term.axis, end=term.axis + 1), INT64, FLOAT64
            )
        elif term.operation == "Cast":
            name = w.cast(w.cast(args[0], FLOAT64, FLOAT32), FLOAT32, FLOAT64)
        elif term.operation == "Where":
            name = w.emit("Where", w.cast(args[0], FLOAT64, _BOOL), *args[1:])
        elif term.operation in ("Equal", "Less"):
            name = w.cast(w.emit(term.operation, *args), _BOOL, FLOAT64)
        else:
            name = w.emit(term.operation, *args)
        names[term] = name
    return [
        w.cast(names[size], FLOAT64, dtype) if isinstance(size, Size) else w.constant([size], dtype)
        for size in node.sizes
    ]


def _vector(w: Writer, node: sized.SizedOp, dtype: DType = INT64) -> str:
    return w.emit("Concat", *_entries(w, node, dtype), axis=0) if node.sizes else w.constant([])


def _reshape(w: Writer, node: sized.ReshapeBySizesOp) -> str:
    return w.emit(
        "Reshape", *w.operands(node), _vector(w, node), allowzero=int(-1 not in node.sizes)
    )


def _slice(w: Writer, node: sized.SliceBySizesOp) -> str:
    settings = w.constant([node.axis]), w.constant([node.step])
    return w.emit("Slice", *w.operands(node), *_entries(w, node), *settings)


def _range(w: Writer, node: sized.RangeOp) -> str:
    dtype = INT64 if node.dtype.kind in "iu" else FLOAT64
    bounds = (w.reshape(entry, ()) for entry in _entries(w, node, dtype))
    return w.cast(w.emit("Range", *bounds), dtype, node.dtype)


def _assume(w: Writer, node: sized.AssumeOp) -> str:
    """ONNX has no assertion, but a runtime refuses to reshape values to an empty shape."""
    (x,) = w.operands(node)
    if node.training:
        return x
    flat = w.emit("Reshape", x, w.emit("Neg", _vector(w, node)), allowzero=1)
    return w.emit("Reshape", flat, w.shape_of(node.inputs[0]), allowzero=1)


def _resize(w: Writer, node: ResampleOp) -> str:
    target = [_vector(w, node, FLOAT32)] if node.by_factors else ["", _vector(w, node)]
    settings = {**node.method._asdict(), "axes": list(node.along)}
    return w.emit("Resize", *w.operands(node), "", *target, **settings)


def _size(w: Writer, node: Op, axis: int) -> str:
    """Of the node's input, as a scalar."""
    return w.emit("Gather", w.shape_of(node.inputs[0]), w.constant(axis))


def _split(w: Writer, node: SplitOp) -> str:
    size = _size(w, node, node.axis)
    length = w.emit("Div", size, w.constant([node.parts]))
    start = w.emit("Mul", length, w.constant(node.index))
    is_last = node.index == node.parts - 1
    end = w.reshape(size, (1,)) if is_last else w.emit("Add", start, length)
    return w.emit("Slice", *w.operands(node), start, end, w.constant([node.axis]))


def _tile(w: Writer, node: TileOp) -> str:
    (x,), rank = w.operands(node), w.rank(node)
    if added := rank - w.rank(node.inputs[0]):
        x = w.emit("Unsqueeze", x, w.constant(range(added)))
    ones = w.constant([1] * (rank - len(node.sizes)))
    return w.emit("Tile", x, w.emit("Concat", ones, *_entries(w, node), axis=0))


def _roll(w: Writer, node: RollOp) -> str:
    size = _size(w, node, node.axis)
    places = w.emit("Range", w.constant(0), size, w.constant(1))
    sources = w.emit("Mod", w.emit("Sub", places, _vector(w, node)), size)
    return w.emit("Gather", *w.operands(node), sources, axis=node.axis)


RULES: dict[type[Op], Callable[[Writer, Any], str]] = {
    sized.ReshapeBySizesOp: _reshape,
    sized.ExpandOp: lambda w, node: w.emit("Expand", *w.operands(node), _vector(w, node)),
    sized.SliceBySizesOp: _slice,
    sized.SizesOp: lambda w, node: _vector(w, node, node.dtype),
    sized.RangeOp: _range,
    sized.AssumeOp: _assume,
    ResampleOp: _resize,
    SplitOp: _split,
    TileOp: _tile,
    RollOp: _roll,
}
