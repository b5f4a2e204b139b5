"""Slicing, padding and concatenation."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, axis_index
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.arguments import bad_argument, integer, integers, number
from hetu_bn.ops.described import DescribedOp, Domain
from hetu_bn.placement import Ctx


def box(begin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """`begin` counts for the trailing axes."""
    starts = [0] * (len(shape) - len(begin)) + list(begin)
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


class CropOp(DescribedOp):
    """The box of the first input that starts at `begin` and has the shape of the second."""

    shape_inputs = (1,)
    begin: tuple[int, ...]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [EmbedOp(output_grad, self.inputs[0], begin=self.begin), None][: len(self.inputs)]

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        return Domain(outputs[0], None, outputs, outputs, box(self.begin, outputs[0]))

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return inputs


class EmbedOp(Builtin):
    """The first input placed at `begin`, in the shape of the second, with `fill` around it."""

    shape_inputs = (1,)
    begin: tuple[int, ...]
    fill: float = 0.0

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [CropOp(output_grad, self.inputs[0], begin=self.begin), None][: len(self.inputs)]

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = self.fill
        out[box(self.begin, x.shape)] = x


class SliceOp(CropOp):
    size: tuple[int, ...]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        if not len(shape) == len(self.begin) == len(self.size):
            raise ShapeError(f"begin and size must each have an entry for every axis of {shape}")
        result = []
        for full, start, size in zip(shape, self.begin, self.size, strict=True):
            if start + max(size, 0) > full:
                raise ShapeError(f"begin {self.begin} and size {self.size} must lie within {shape}")
            result.append(full - start if size == -1 else size)
        return tuple(result)


class PadOp(EmbedOp):
    end: tuple[int, ...]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        leading = len(shape) - len(self.begin)
        if leading < 0:
            raise ShapeError(f"paddings must have at most {len(shape)} pairs for shape {shape}")
        sizes = zip(shape[leading:], self.begin, self.end, strict=True)
        return (*shape[:leading], *(size + before + after for size, before, after in sizes))


class ConcatenateOp(Builtin):
    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        first = input_shapes[0]
        axis = axis_index(self.axis, len(first))
        before, after = first[:axis], first[axis + 1 :]
        for shape in input_shapes:
            if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
                raise ShapeError(
                    f"shapes must agree except on axis {axis}, got {first} and {shape}"
                )
        return (*before, sum(shape[axis] for shape in input_shapes), *after)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [
            PieceOp(
                output_grad, *self.inputs[:count], axis=self.axis, shape_inputs=_after_one(count)
            )
            for count in range(1, len(self.inputs) + 1)
        ]

    def evaluate(self, out: Array, *inputs: Array) -> None:
        np.concatenate(inputs, axis=self.axis, out=out)


def _after_one(count: int) -> tuple[int, ...]:
    return tuple(range(1, count + 1))


class PieceOp(Builtin):
    """Of a concatenation that starts with the other inputs, the piece that the last one filled."""

    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[-1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        whole, *pieces = self.inputs
        shapes = _after_one(len(self.inputs))
        placed = PlacePieceOp(output_grad, *pieces, whole, axis=self.axis, shape_inputs=shapes)
        return [placed, *[None] * len(pieces)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        begin = _start(input_shapes[1:], self.axis)
        return CropOp(self.inputs[0], self.inputs[-1], begin=begin)


class PlacePieceOp(Builtin):
    """The gradient of PieceOp. Inputs: the piece, the pieces up to and with it, the whole."""

    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[-1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        pieces = self.inputs[1:-1]
        piece = PieceOp(output_grad, *pieces, axis=self.axis, shape_inputs=_after_one(len(pieces)))
        return [piece, *[None] * (len(pieces) + 1)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        begin = _start(input_shapes[1:-1], self.axis)
        return EmbedOp(self.inputs[0], self.inputs[-1], begin=begin)


def _start(pieces: Sequence[Shape], axis: int) -> tuple[int, ...]:
    begin = [0] * len(pieces[0])
    begin[axis] = sum(shape[axis] for shape in pieces[:-1])
    return tuple(begin)


def slice_op(node: Op, begin: Sequence[int], size: Sequence[int], ctx: Ctx = None) -> Op:
    return SliceOp(
        node, begin=integers("begin", begin, 0), size=integers("size", size, -1), ctx=ctx
    )


def concatenate_op(node_list: Sequence[Op], axis: int = 0, ctx: Ctx = None) -> Op:
    nodes = as_nodes(node_list, "node_list")
    if not nodes:
        raise bad_argument("node_list", "a list of one node or more", node_list)
    return ConcatenateOp(*nodes, axis=integer("axis", axis), ctx=ctx)


def concat_op(node_A: Op, node_B: Op, axis: int = 0, ctx: Ctx = None) -> Op:
    return concatenate_op([node_A, node_B], axis, ctx)


def pad_op(
    node_A: Op,
    paddings: Sequence[Sequence[int]],
    mode: str = "CONSTANT",
    constant_values: float = 0,
    ctx: Ctx = None,
) -> Op:
    if str(mode).upper() != "CONSTANT":
        raise bad_argument("mode", "'CONSTANT'", mode)
    pairs = [integers("paddings", sizes, 0) for sizes in paddings]
    if any(len(sizes) != 2 for sizes in pairs):
        raise bad_argument("paddings", "a list of (before, after) pairs", paddings)
    begin, end = tuple(sizes[0] for sizes in pairs), tuple(sizes[1] for sizes in pairs)
    fill = number("constant_values", constant_values)
    return PadOp(node_A, begin=begin, end=end, fill=fill, ctx=ctx)
