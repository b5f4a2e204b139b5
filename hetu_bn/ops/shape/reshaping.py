"""Reshapes and transposes. The planner makes them views: no kernel, and a copy only if needed."""

import math
from collections.abc import Sequence

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, axis_index, axis_indices, is_known
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument, integers
from hetu_bn.ops.base.views import ReshapeLikeOp, ReshapeOp, TransposeOp


class MatchTargetOp(ReshapeLikeOp):
    """A loss's target in the shape of the prediction. They may differ only in axes of size 1."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        target, prediction = ([size for size in shape if size != 1] for shape in input_shapes)
        if all(map(is_known, input_shapes)) and target != prediction:
            raise ShapeError(f"the target must have shape {input_shapes[1]}, got {input_shapes[0]}")
        return input_shapes[1]


class AppendAxisOp(ReshapeOp):
    """One value per row of the second input, shaped to broadcast along those rows."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return (*input_shapes[1][:-1], 1)


class AlongAxisOp(ReshapeOp):
    """A vector, shaped to broadcast along one axis of the second input."""

    shape_inputs = (1,)
    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        vector, full = input_shapes
        (axis,) = axis_indices([self.axis], len(full))
        if math.prod(vector) != full[axis]:
            raise ShapeError(
                f"expected {full[axis]} values for axis {axis} of {full}, got {vector}"
            )
        return tuple(size if i == axis else 1 for i, size in enumerate(full))


class MoveAxisOp(TransposeOp):
    """NumPy's `moveaxis`: a transpose that can be defined before the rank is known."""

    source: int
    destination: int

    def permutation(self, rank: int) -> tuple[int, ...]:
        order = list(range(rank))
        moved = order.pop(axis_index(self.source, rank))
        order.insert(axis_index(self.destination, rank), moved)
        return tuple(order)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [move_axis(output_grad, self.destination, self.source)]


def move_axis(node: Op, source: int, destination: int, ctx: Ctx = None) -> Op:
    """NumPy's `moveaxis`, for one axis."""
    if source == destination == -1:
        return node
    return MoveAxisOp(node, source=source, destination=destination, ctx=ctx)


def array_reshape_op(node: Op, output_shape: Sequence[int], ctx: Ctx = None) -> Op:
    """The same values in another shape, in which one size may be -1 for "the rest".

    >>> ht.array_reshape_op(ht.placeholder_op("x", shape=(2, 3, 4)), (-1, 4)).shape
    (6, 4)
    """
    shape = integers("output_shape", output_shape, low=-1)
    if shape.count(-1) > 1:
        raise bad_argument("output_shape", "a shape with at most one -1", output_shape)
    return ReshapeOp(node, to=shape, ctx=ctx)


def transpose_op(node_A: Op, perm: Sequence[int] | None = None, ctx: Ctx = None) -> Op:
    """The axes in the order `perm`; by default, reversed."""
    return TransposeOp(node_A, perm=None if perm is None else integers("perm", perm), ctx=ctx)
