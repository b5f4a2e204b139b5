"""Slicing, padding and concatenation."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, axis_index
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.base.arguments import bad_argument, integer, integers, number
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.constants import held, is_integral
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.ops.shape.take import take, with_size


def box(begin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The slices of a box of this shape. `begin` counts for the trailing axes."""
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
    """The box at `begin` of shape `size`, where -1 means the rest of the axis."""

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

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.respelled(size=shape)


def _padded_shape(shape: Shape, begin: Shape, end: Shape) -> Shape:
    leading = len(shape) - len(begin)
    if leading < 0:
        raise ShapeError(f"paddings must have at most {len(shape)} pairs for shape {shape}")
    sizes = zip(shape[leading:], begin, end, strict=True)
    return (*shape[:leading], *(size + before + after for size, before, after in sizes))


class PadOp(EmbedOp):
    """The input with `begin` and `end` elements of `fill` around its last axes."""

    end: tuple[int, ...]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return _padded_shape(input_shapes[0], self.begin, self.end)


class BorderPadOp(CompositeOp):
    """Padding with the input's own elements. `mode` is NumPy's "reflect" or "edge"."""

    is_linear = True
    begin: tuple[int, ...]
    end: tuple[int, ...]
    mode: Literal["reflect", "edge"]

    def _margins(self, rank: int) -> list[tuple[int, tuple[int, int]]]:
        pairs = enumerate(zip(self.begin, self.end, strict=True), rank - len(self.begin))
        return [(axis, pair) for axis, pair in pairs if any(pair)]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        padded = _padded_shape(shape, self.begin, self.end)
        for axis, pair in self._margins(len(shape)):
            if shape[axis] < (least := max(pair) + 1 if self.mode == "reflect" else 1):
                raise ShapeError(
                    f"for {self.mode.upper()} padding of {pair}, "
                    f"axis {axis} must have size {least} or more, got shape {shape}"
                )
        return padded

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        x = self.inputs[0]
        for axis, pair in reversed(self._margins(len(shape))):
            x = take(x, axis, np.pad(np.arange(input_shapes[0][axis]), pair, self.mode))
        return x


class ConcatenateOp(Builtin):
    """The inputs, one after the other along `axis`."""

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
        # Each tells by its shape where a piece ends. None is ever computed.
        heads = itertools.accumulate(self.inputs, functools.partial(ConcatenateOp, axis=self.axis))
        pairs = zip(self.inputs, heads, strict=True)
        return [PieceOp(output_grad, piece, head, axis=self.axis) for piece, head in pairs]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.respelled(axis=self.axis % len(shape))

    def evaluate(self, out: Array, *inputs: Array) -> None:
        np.concatenate(inputs, axis=self.axis, out=out)


class PieceOp(CompositeOp):
    """The box of the first input that has the second's shape, and ends where the third does."""

    is_linear = True
    shape_inputs = (1, 2)
    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        start = input_shapes[2][self.axis] - shape[self.axis]
        begin = with_size((0,) * len(shape), self.axis % len(shape), start)
        return CropOp(*self.inputs[:2], begin=begin)


def slice_op(node: Op, begin: Sequence[int], size: Sequence[int], ctx: Ctx = None) -> Op:
    """The box that starts at `begin` and has shape `size`, where -1 means the rest of the axis.

    Both have an entry for every axis. `node[1:4, 2:]` is `slice_op(node, (1, 2), (3, -1))`.
    """
    return SliceOp(
        node, begin=integers("begin", begin, 0), size=integers("size", size, -1), ctx=ctx
    )


def concatenate_op(node_list: Sequence[Op], axis: int = 0, ctx: Ctx = None) -> Op:
    """Joins nodes along an axis. Their shapes must agree on the other axes."""
    nodes = as_nodes(node_list, "node_list")
    if not nodes:
        raise bad_argument("node_list", "a list of one node or more", node_list)
    return ConcatenateOp(*nodes, axis=integer("axis", axis), ctx=ctx)


def concat_op(node_A: Op, node_B: Op, axis: int = 0, ctx: Ctx = None) -> Op:
    """Hetu's spelling of `concatenate_op` for two nodes."""
    return concatenate_op([node_A, node_B], axis, ctx)


def pad_op(
    node_A: Op,
    paddings: Sequence[Sequence[int]],
    mode: str = "CONSTANT",
    constant_values: float = 0,
    ctx: Ctx = None,
) -> Op:
    """Adds elements before and after the last axes.

    Args:
        paddings: A `(before, after)` pair for each of the last axes, in the order of the axes.
        mode: "CONSTANT" adds `constant_values`. "EDGE" repeats the outermost element. "REFLECT"
            mirrors the input about that element, so the padding must be shorter than the axis.

    Example:
        >>> x = ht.Variable("x", value=[1.0, 2.0, 3.0])
        >>> ht.Executor([ht.pad_op(x, [(2, 1)], "REFLECT")]).run()[0].asnumpy().tolist()
        [3.0, 2.0, 1.0, 2.0, 3.0, 2.0]
    """
    if (kind := str(mode).lower()) not in ("constant", "reflect", "edge"):
        raise bad_argument("mode", "'CONSTANT', 'REFLECT' or 'EDGE'", mode)
    if not isinstance(paddings, Iterable):
        raise bad_argument("paddings", "a list of (before, after) pairs", paddings, True)
    pairs = [integers("paddings", sizes, 0) for sizes in paddings]
    if any(len(sizes) != 2 for sizes in pairs):
        raise bad_argument("paddings", "a list of (before, after) pairs", paddings)
    begin, end = tuple(sizes[0] for sizes in pairs), tuple(sizes[1] for sizes in pairs)
    fill = number("constant_values", constant_values)
    if kind != "constant":
        return BorderPadOp(node_A, begin=begin, end=end, mode=kind, ctx=ctx)
    if is_integral(node_A):
        is_mask = node_A.dtype.kind == "b"
        fill = bool(fill) if is_mask else held("constant_values", constant_values, node_A.dtype)
    return PadOp(node_A, begin=begin, end=end, fill=fill, ctx=ctx)
