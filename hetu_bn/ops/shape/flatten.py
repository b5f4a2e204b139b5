"""Joining neighbouring axes into one."""

import math
from collections.abc import Sequence

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, axis_index
from hetu_bn.ops.base.views import ReshapeOp


class FlattenOp(ReshapeOp):
    """The axes from `start` to `end`, both included, as one. It needs no rank to be defined."""

    start: int
    end: int

    def span(self, rank: int) -> tuple[int, int]:
        """The joined axes as the bounds of a slice."""
        start, end = axis_index(self.start, rank), axis_index(self.end, rank)
        if start > end:
            raise ShapeError(f"axis {self.start} comes after axis {self.end} at rank {rank}")
        return start, end + 1

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        start, stop = self.span(len(shape))
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])
