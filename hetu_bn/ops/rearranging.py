"""Splitting, tiling and rolling: slices and lookups that follow from the input's shape."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.errors import ShapeError
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, axis_index
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.linear_map import LinearMapOp
from hetu_bn.ops.slicing import SliceOp
from hetu_bn.ops.take import take, with_size


class SplitOp(LinearMapOp):
    """Part `index` of `parts` equal ones along `axis`. The last also takes the remainder."""

    axis: int
    index: int
    parts: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        axis = axis_index(self.axis, len(shape))
        if shape[axis] < self.parts:
            raise ShapeError(f"axis {axis} of shape {shape} is too short for {self.parts} parts")
        length = shape[axis] // self.parts
        is_last = self.index == self.parts - 1
        return with_size(shape, axis, shape[axis] - length * self.index if is_last else length)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        axis = self.axis % len(shape)
        start = input_shapes[0][axis] // self.parts * self.index
        return SliceOp(self.inputs[0], begin=with_size((0,) * len(shape), axis, start), size=shape)


class TileOp(LinearMapOp):
    """`np.tile(x, reps)`."""

    reps: tuple[int, ...]

    def _aligned(self, shape: Shape) -> tuple[Shape, Shape]:
        """The shape and the repeats, with ones in front of the shorter."""
        extra = len(self.reps) - len(shape)
        return (1,) * extra + shape, (1,) * -extra + self.reps

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return tuple(size * n for size, n in zip(*self._aligned(input_shapes[0]), strict=True))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        sizes, reps = self._aligned(input_shapes[0])
        x = self.inputs[0] if sizes == input_shapes[0] else ReshapeOp(self.inputs[0], to=sizes)
        for axis in reversed(range(len(sizes))):
            if reps[axis] != 1:
                x = take(x, axis, np.tile(np.arange(sizes[axis]), reps[axis]))
        return x


class RollOp(LinearMapOp):
    """`np.roll(x, shift, axis)`, for one axis."""

    shift: int
    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        axis_index(self.axis, len(input_shapes[0]))
        return input_shapes[0]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        axis = self.axis % len(shape)
        return take(self.inputs[0], axis, np.roll(np.arange(shape[axis]), self.shift))
