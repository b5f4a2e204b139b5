"""Sums, means and extremes, and the broadcasts that are their gradients."""

import math
from collections.abc import Sequence
from typing import ClassVar

from hetu_bn.core.dtypes import FLOAT32, INT64, Array, DType, floating, summed, widened
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, axis_index, axis_indices, require_broadcasts_to
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels.ir import Expr, arithmetic_type, parameter, reduce, total
from hetu_bn.ops.base.arguments import bad_argument, integer, integers
from hetu_bn.ops.base.described import DescribedOp, Domain, per_channel
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.shape.reshaping import AlongAxisOp


class _OverAxes(DescribedOp):
    axes: tuple[int, ...] | None
    keepdims: bool | tuple[bool, ...]
    scalar_shape: Shape = ()  # of a result that has no axis left

    def reduced_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank)) if self.axes is None else axis_indices(self.axes, rank)

    def kept_shape(self, shape: Shape) -> Shape:
        return per_channel(shape, self.reduced_axes(len(shape)))

    def kept_axes(self, rank: int) -> dict[int, bool]:
        """For each reduced axis, in ascending order, whether it stays with size 1."""
        axes = self.reduced_axes(rank)
        keep = [self.keepdims] * len(axes) if isinstance(self.keepdims, bool) else self.keepdims
        if len(keep) != len(axes):
            raise ShapeError(f"keepdims must have one entry for each of {len(axes)} axes")
        return dict(sorted(zip(axes, keep, strict=True)))

    def with_plain_axes(self, rank: int, **attributes: object) -> Op:
        """The node with `axes` and `keepdims` as in `kept_axes`."""
        kept = self.kept_axes(rank)
        return self.respelled(axes=tuple(kept), keepdims=tuple(kept.values()), **attributes)

    def count(self, shape: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in self.reduced_axes(len(shape)))


class Reduction(_OverAxes):
    """The base of the ops that combine the elements along `axes`. None means all axes."""

    reduces = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        kept, sizes = self.kept_axes(len(shape)), enumerate(self.kept_shape(shape))
        return tuple(size for axis, size in sizes if kept.get(axis, True)) or self.scalar_shape

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.with_plain_axes(len(input_shapes[0]))

    def spread(self, value: Op, averages: bool = False) -> Op:
        """A value of the result's shape, repeated to the input's."""
        return SpreadOp(value, self.inputs[0], averages=averages, **self.attributes)

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        (shape,) = inputs
        return Domain(shape, self.reduced_axes(len(shape)), inputs, [self.kept_shape(shape)])


class ReduceSumOp(Reduction):
    """The sum, taken in 64 bits."""

    averages = False

    def output_dtypes(self) -> tuple[DType, ...]:
        dtype = self.inputs[0].dtype
        return (floating(dtype) if self.averages else summed(dtype),)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.spread(output_grad, self.averages)]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        (x,) = inputs
        if "float" not in dtype:
            return [reduce("add", x.astype(dtype))]
        return [total(x) / parameter(size) if self.averages else total(x)]


class ReduceMeanOp(ReduceSumOp):
    """The mean, taken in float64."""

    averages = True


class _Extreme(Reduction):
    kind: ClassVar[str]
    may_be_empty: bool = False  # an empty axis then gives infinity, and is no error

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        if self.count(input_shapes[0]) < 1 and not self.may_be_empty:
            raise ShapeError(f"an empty axis has no {self.kind}imum, got shape {input_shapes[0]}")
        return super().infer_shape(input_shapes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        hits = (self.inputs[0] == self.spread(self)).astype(widened(self.dtype))
        return [hits * self.spread(output_grad / ReduceSumOp(hits, **self.attributes))]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [reduce(self.kind, inputs[0].astype(arithmetic_type(dtype)))]


class ReduceMaxOp(_Extreme):
    """The largest value. NaN wins."""

    kind = "max"


class ReduceMinOp(_Extreme):
    """The smallest value. NaN wins."""

    kind = "min"


class SpreadOp(_OverAxes):
    """A reduction's gradient: the first input, repeated to the shape of the second."""

    shape_inputs = (1,)
    averages: bool

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        kind = ReduceMeanOp if self.averages else ReduceSumOp
        settings = {name: value for name, value in self.attributes.items() if name != "averages"}
        return [kind(output_grad, **settings), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        # Other packages' back ends know the setting as `mean`, which on a user's node is a method.
        return self.with_plain_axes(len(shape), mean=self.averages)

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        (shape,) = outputs
        return Domain(shape, None, [self.kept_shape(shape)], outputs, repeats=self.count(shape))

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        (x,) = inputs
        return [x.real / x.real.number(size) if self.averages else x]


class BroadcastToOp(DescribedOp):
    """The first input, repeated to the shape of the second."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        require_broadcasts_to(input_shapes[0], input_shapes[1], "the first input")
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [SumToOp(output_grad, self.inputs[0]), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.inputs[0] if input_shapes[0] == shape else self

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return inputs


class SumToOp(Builtin):
    """Undoes broadcasting: the first input, summed down to the shape of the second."""

    shape_inputs = (1,)
    is_passive = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        require_broadcasts_to(input_shapes[1], input_shapes[0], "the second input")
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [BroadcastToOp(output_grad, self.inputs[0]), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        node, full = self.inputs[0], input_shapes[0]
        padded = (1,) * (len(full) - len(shape)) + shape
        if axes := [axis for axis, size in enumerate(full) if size != padded[axis]]:
            node = reduce_sum_op(node, axes, keepdims=True)
        return node if padded == shape else ReshapeOp(node, to=shape)


class ArgmaxOp(Builtin):
    """The position of the first largest value along `dim`. NaN wins."""

    dim: int
    element_type: DType = INT64
    scalar_shape: Shape = ()

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        axis = axis_index(self.dim, len(shape))
        if shape[axis] < 1:
            raise ShapeError(f"axis {axis} must not be empty, got shape {shape}")
        if self.element_type == FLOAT32 and shape[axis] - 1 > 2**24:
            raise ShapeError(
                f"float32 would round the positions on axis {axis} of shape {shape}; "
                "node.argmax gives int64"
            )
        return shape[:axis] + shape[axis + 1 :] or self.scalar_shape

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.respelled(dim=self.dim % len(input_shapes[0]))

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x.argmax(axis=self.dim)


Axes = int | Sequence[int] | None
KeepDims = bool | Sequence[bool]
_HETU_SCALAR = (1,)  # Hetu has no arrays of rank 0


def hetu_reduction(
    kind: type[Reduction], node: Op, axes: Axes, keepdims: KeepDims, ctx: Ctx
) -> Reduction:
    """With Hetu's arguments, and its shape (1,) for a result that has no axis left."""
    flags = tuple(map(bool, keepdims)) if isinstance(keepdims, Sequence) else bool(keepdims)
    indices = None if axes is None else integers("axes", axes)
    if indices is not None and isinstance(flags, tuple) and len(flags) != len(indices):
        raise bad_argument("keepdims", "a bool, or one bool for each axis", keepdims)
    return kind(node, axes=indices, keepdims=flags, scalar_shape=_HETU_SCALAR, ctx=ctx)


def reduce_sum_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The sum over some axes. A result with no axis left has shape (1,), unlike `node.sum()`.

    Args:
        axes: One axis, a list of them, or None for all.
        keepdims: Whether the summed axes stay, with size 1: one bool, or one for each axis.

    >>> ht.reduce_sum_op(ht.placeholder_op("x", shape=(2, 3, 4)), [0, 2], [True, False]).shape
    (1, 3)
    """
    return hetu_reduction(ReduceSumOp, node, axes, keepdims, ctx)


def reduce_mean_op(node: Op, axes: Axes, keepdims: KeepDims = False, ctx: Ctx = None) -> Op:
    """The mean over some axes, with the arguments of `reduce_sum_op`."""
    return hetu_reduction(ReduceMeanOp, node, axes, keepdims, ctx)


def broadcastto_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A repeated to the shape of B, by NumPy's broadcasting. B's values are not used."""
    return BroadcastToOp(node_A, node_B, ctx=ctx)


def conv2d_broadcastto_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    """A, which has one value per channel, repeated to the shape (N, C, H, W) of B."""
    return BroadcastToOp(AlongAxisOp(node_A, node_B, axis=1, ctx=ctx), node_B, ctx=ctx)


def argmax_op(node: Op, dim: int = 0, ctx: Ctx = None) -> Op:
    """The position of the first largest value along `dim`, as float32. See also `node.argmax`.

    An axis of more than 2**24 + 1 elements, whose positions float32 would round, is refused.
    """
    axis = integer("dim", dim)
    return ArgmaxOp(node, dim=axis, element_type=FLOAT32, scalar_shape=_HETU_SCALAR, ctx=ctx)
