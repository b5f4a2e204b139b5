"""Running sums."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, DType, summed
from hetu_bn.core.shapes import Shape, axis_index
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op


class CumSumOp(Builtin):
    """NumPy's `cumsum` along `axis`, or from that axis's end. Floats are added in float64."""

    axis: int
    reverse: bool = False

    def output_dtypes(self) -> tuple[DType, ...]:
        return (summed(self.inputs[0].dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        axis_index(self.axis, len(input_shapes[0]))
        return input_shapes[0]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [CumSumOp(output_grad, axis=self.axis, reverse=not self.reverse)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.respelled(axis=self.axis % len(shape))

    def evaluate(self, out: Array, x: Array) -> None:
        if self.reverse:
            out, x = np.flip(out, self.axis), np.flip(x, self.axis)
        out[...] = np.cumsum(x, self.axis, FLOAT64 if out.dtype in FLOATS else out.dtype)
