"""Reshapes and padding whose amounts follow from sizes that only a feed will tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape, require_rank
from hetu_bn.ops.reshaping import ReshapeLikeOp, ReshapeOp
from hetu_bn.ops.slicing import CropOp, PadOp


class ReshapeBySizesOp(ReshapeOp):
    """Each entry of `to` is multiplied by the sizes that `factors` lists for it."""

    factors: tuple[tuple[tuple[int, int], ...], ...]  # (input, axis) pairs

    def target(self, input_shapes: Sequence[Shape]) -> Shape:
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


@dataclass(frozen=True)
class SamePadding:
    """What an image needs around it for a window to give ceil(size / stride) positions."""

    reach: Shape
    stride: Shape
    odd_first: bool  # whether an odd row or column goes before the image

    def margins(self, sizes: Shape) -> tuple[Shape, Shape]:
        """Before and after, for this height and width."""
        spans = zip(sizes, self.reach, self.stride, strict=True)
        totals = [max(reach - 1 - (size - 1) % stride, 0) for size, reach, stride in spans]
        less, more = tuple(n // 2 for n in totals), tuple((n + 1) // 2 for n in totals)
        return (more, less) if self.odd_first else (less, more)


class SamePadOp(Builtin):
    padding: SamePadding
    fill: float = 0.0

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (x,) = input_shapes
        require_rank(x, 4, "the input (N, C, H, W)")
        return (*x[:2], *map(sum, zip(x[2:], *self.padding.margins(x[2:]), strict=True)))

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [SameCropOp(output_grad, self.inputs[0], padding=self.padding)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        begin, end = self.padding.margins(input_shapes[0][2:])
        return PadOp(self.inputs[0], begin=begin, end=end, fill=self.fill)


class SameCropOp(Builtin):
    """The first input without the padding that the second would get."""

    shape_inputs = (1,)
    padding: SamePadding

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [SamePadOp(output_grad, padding=self.padding), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return CropOp(*self.inputs, begin=self.padding.margins(shape[2:])[0])
