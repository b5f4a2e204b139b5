"""Splitting, tiling and rolling in ONNX, for sizes that only the model's inputs will tell."""

from collections.abc import Callable
from typing import Any

from hetu_bn.graph.node import Op
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.rearranging import RollOp, SplitOp, TileOp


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
    return w.emit("Tile", x, w.constant((1,) * (rank - len(node.reps)) + node.reps))


def _roll(w: Writer, node: RollOp) -> str:
    size = _size(w, node, node.axis)
    places = w.emit("Range", w.constant(0), size, w.constant(1))
    sources = w.emit("Mod", w.emit("Sub", places, w.constant(node.shift)), size)
    return w.emit("Gather", *w.operands(node), sources, axis=node.axis)


RULES: dict[type[Op], Callable[[Writer, Any], str]] = {
    SplitOp: _split,
    TileOp: _tile,
    RollOp: _roll,
}
