"""Max pooling of integers that float32, in which the pooling kernels compute, would round."""

import functools
from collections.abc import Sequence

from hetu_bn.core.dtypes import limits
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.math.arithmetic import MaximumOp
from hetu_bn.ops.nn.window import Window
from hetu_bn.ops.shape.slicing import pad_op


class IntegerMaxPoolOp(CompositeOp):
    """The maximum of the slices that the window's taps meet, along one axis after the other."""

    window: Window
    kernel: Shape

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (x,) = input_shapes
        return (*x[:2], *(axis.output for axis in self.window.resolve(x, self.kernel)))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        axes, (lowest, _) = self.window.resolve(input_shapes[0], self.kernel), limits(self.dtype)
        x = pad_op(self.inputs[0], [(a.low, a.end) for a in axes], constant_values=lowest)
        for place, axis in enumerate(axes, 2):
            span, before = (axis.output - 1) * axis.stride + 1, [slice(None)] * place
            starts = range(0, axis.reach, axis.dilation)
            taps = (x[(*before, slice(at, at + span, axis.stride))] for at in starts)
            x = functools.reduce(MaximumOp, taps)
        return x
