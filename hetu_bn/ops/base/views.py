"""The two kinds of view. The planner gives them no kernel, and a copy only if it must."""

import math
from collections.abc import Sequence

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, axis_indices
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op


def reshaped_shape(old: Shape, to: Shape) -> Shape:
    """`to`, with the size that its -1 stands for in an array of the shape `old`."""
    size, known = math.prod(old), math.prod(length for length in to if length != -1)
    rest = size // known if known else 0
    shape = tuple(rest if length == -1 else length for length in to)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ShapeError(f"cannot reshape {old} to {to}")
    return shape


class ReshapeOp(Builtin):
    """The same values in the shape `to`, where one size may be -1."""

    to: Shape

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return reshaped_shape(input_shapes[0], self.to)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [ReshapeLikeOp(output_grad, self.inputs[0]), None][: len(self.inputs)]


class ReshapeLikeOp(ReshapeOp):
    """The first input in the shape of the second."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        shape, target = input_shapes
        if math.prod(shape) != math.prod(target):
            raise ShapeError(f"cannot reshape {shape} to {target}")
        return target


class TransposeOp(Builtin):
    """The axes in the order `perm`, or reversed if that is None."""

    perm: tuple[int, ...] | None

    def permutation(self, rank: int) -> tuple[int, ...]:
        """For each axis of the output, the input's axis, counted from the front."""
        if self.perm is None:
            return tuple(reversed(range(rank)))
        if len(self.perm) != rank:
            raise ShapeError(f"perm must list all {rank} axes, got {list(self.perm)}")
        return axis_indices(self.perm, rank)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        return tuple(shape[axis] for axis in self.permutation(len(shape)))

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        if self.perm is None:
            return [TransposeOp(output_grad, perm=None)]
        perm = self.permutation(len(self.perm))
        return [TransposeOp(output_grad, perm=tuple(map(perm.index, range(len(perm)))))]
