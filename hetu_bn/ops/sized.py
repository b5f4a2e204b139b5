"""A reshape whose target follows from sizes that only a feed will tell."""

import math
from collections.abc import Sequence

from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape
from hetu_bn.ops.reshaping import ReshapeLikeOp, ReshapeOp


class ReshapeBySizesOp(ReshapeOp):
    """Each entry of `to` is multiplied by the sizes that `factors` lists for it."""

    factors: tuple[tuple[tuple[int, int], ...], ...]  # (input, axis) pairs

    def target(self, input_shapes: Sequence[Shape]) -> Shape:
        """The shape to reshape to, which may still hold a -1."""
        return tuple(
            size * math.prod(input_shapes[index][axis] for index, axis in pairs)
            for size, pairs in zip(self.to, self.factors, strict=True)
        )

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        to = self.target(input_shapes)
        if any(size is FREE for size in to):
            return tuple(FREE if size == -1 else size for size in to)
        return ReshapeOp.infer_shape(self.variant(to=to), input_shapes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [ReshapeLikeOp(output_grad, self.inputs[0]), *[None] * len(self.shape_inputs)]
