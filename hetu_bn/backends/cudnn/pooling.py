"""Pooling, in whichever of cuDNN's two layouts the input has."""

from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import chain
from gpu_links.cudnn.pooling import Pooling
from hetu_bn.backends.cudnn.common import element_of, image_layouts, rule
from hetu_bn.devices import Call
from hetu_bn.ir import CHANNELS_LAST, Kernel, Options, Step
from hetu_bn.ops.pooling import (
    AvgPool2dGradientOp,
    AvgPool2dOp,
    MaxPool2dGradientOp,
    MaxPool2dOp,
    PoolingPass,
)


@rule(MaxPool2dOp, AvgPool2dOp, MaxPool2dGradientOp, AvgPool2dGradientOp)
def pool(op: PoolingPass, step: Step, options: Options) -> Kernel:
    forward = isinstance(op, MaxPool2dOp | AvgPool2dOp)
    maximum = isinstance(op, MaxPool2dOp | MaxPool2dGradientOp)
    given, out = step.inputs[-1], step.outputs[0]
    shapes = (given.shape, out.shape) if forward else (out.shape, given.shape)
    channels_last = step.inputs[0].order == CHANNELS_LAST
    window = op.kernel, op.window.padding, op.window.stride
    pooling = Pooling(maximum, shapes, element_of(step), channels_last, *window)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        if forward:
            return pooling.forward(inputs[0], outputs[0])
        if not maximum:
            return pooling.backward(outputs[0], inputs[0], inputs[0], outputs[0])
        x, dy = inputs  # cuDNN also wants the maxima, which the step does not have
        return chain([pooling.forward(x, scratch), pooling.backward(x, scratch, dy, outputs[0])])

    scratch_bytes = given.nbytes if maximum and not forward else 0
    return Kernel(bind, "", *image_layouts(step, channels_last), scratch_bytes)
