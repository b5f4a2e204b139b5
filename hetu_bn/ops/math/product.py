"""The product over axes."""

from collections.abc import Sequence

from hetu_bn.core.dtypes import FLOAT64, FLOATS, DType, summed
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.kernels.ir import Expr, reduce
from hetu_bn.ops.base.basic import cast_op
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.ops.math.reduction import Reduction
from hetu_bn.ops.shape.slicing import pad_op


class ReduceMulOp(Reduction):
    """The product over `axes`, taken in 64 bits."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (summed(self.inputs[0].dtype),)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        # Dividing the product by each factor would fail at a factor of 0.
        return PairwiseProductOp(self.inputs[0], reduction=self).pullback([output_grad], [True])

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [reduce("mul", inputs[0].astype("float64" if self.dtype in FLOATS else dtype))]


class PairwiseProductOp(CompositeOp):
    """The same as its `reduction`, by multiplying halves. It is there to be differentiated."""

    reduction: ReduceMulOp

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return self.reduction.infer_shape(input_shapes)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        (full,) = input_shapes
        axes, count = self.reduction.reduced_axes(len(full)), self.reduction.count(full)
        kept = [axis for axis in range(len(full)) if axis not in axes]
        x: Op = TransposeOp(cast_op(self.inputs[0], FLOAT64), perm=(*kept, *axes))
        x = ReshapeOp(x, to=(*(full[axis] for axis in kept), count))
        length = 1 << max(count - 1, 0).bit_length()
        x = pad_op(x, [(0, length - count)], constant_values=1)
        while length := length // 2:
            x = x[..., :length] * x[..., length:]
        return cast_op(ReshapeOp(x, to=shape), self.dtype)
