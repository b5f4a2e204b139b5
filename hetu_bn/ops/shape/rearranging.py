"""Splitting, tiling and rolling: slices and lookups that follow from the input's shape."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, axis_index
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.shape.sized import ExpandOp, SizedOp
from hetu_bn.ops.shape.slicing import SliceOp
from hetu_bn.ops.shape.take import take, with_size


class SplitOp(CompositeOp):
    """Part `index` of `parts` equal ones along `axis`. The last also takes the remainder."""

    is_linear = True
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


class TileOp(SizedOp):
    """`np.tile(x, sizes)`."""

    is_linear = True

    def _pairs(self, input_shapes: Sequence[Shape]) -> list[tuple[int, int]]:
        """The repeats and the size of each axis, with ones in front of the shorter list."""
        repeats, shape = self.integers(input_shapes), input_shapes[0]
        if any(count < 0 for count in repeats):
            raise ShapeError(f"no count may be negative, got {repeats}")
        extra = len(repeats) - len(shape)
        return list(zip((1,) * -extra + repeats, (1,) * extra + shape, strict=True))

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return tuple(count * size for count, size in self._pairs(input_shapes))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        pairs = self._pairs(input_shapes)
        spaced = ReshapeOp(self.inputs[0], to=tuple(n for _, size in pairs for n in (1, size)))
        return ReshapeOp(ExpandOp.of([n for pair in pairs for n in pair], spaced), to=shape)


class RollOp(SizedOp):
    """`np.roll` along one axis. Its one size is the shift."""

    is_linear = True
    axis: int

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        axis_index(self.axis, len(input_shapes[0]))
        return input_shapes[0]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        axis, (shift,) = self.axis % len(shape), self.integers(input_shapes)
        return take(self.inputs[0], axis, np.roll(np.arange(shape[axis]), shift))
