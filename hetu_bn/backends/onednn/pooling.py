"""Pooling, and the mean over height and width, which is pooling with one window."""

from cpu_links.onednn.library import Algorithm
from cpu_links.onednn.memory import dense
from cpu_links.onednn.pooling import MaxPoolingBackward, Pooling
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import Bindable, described, kernel, rule
from hetu_bn.ir import CHANNELS_LAST, Kernel, Options, Step, Value, plain
from hetu_bn.ops.pooling import (
    AvgPool2dGradientOp,
    AvgPool2dOp,
    MaxPool2dGradientOp,
    MaxPool2dOp,
    PoolingPass,
)
from hetu_bn.ops.reduction import ReduceMeanOp, SpreadOp

_MAX, _AVERAGE = Algorithm.POOLING_MAX, Algorithm.POOLING_AVG_INCLUDE_PADDING


@rule(MaxPool2dOp, AvgPool2dOp, MaxPool2dGradientOp, AvgPool2dGradientOp)
def pool(op: PoolingPass, step: Step, options: Options) -> Kernel:
    forward = isinstance(op, MaxPool2dOp | AvgPool2dOp)
    images = step.inputs[-1], step.outputs[0]
    source, result = (described(value, CHANNELS_LAST) for value in images[:: 1 if forward else -1])
    algorithm = _MAX if isinstance(op, MaxPool2dOp | MaxPool2dGradientOp) else _AVERAGE
    problem = Pooling(algorithm, source, result, op.kernel, op.window.stride, op.window.padding)
    primitive: Bindable
    if forward:
        primitive = problem.forward()
    else:
        primitive = MaxPoolingBackward(problem) if algorithm == _MAX else problem.backward()
    layouts = dict.fromkeys(range(len(step.inputs)), CHANNELS_LAST)
    return kernel(primitive, input_layouts=layouts, output_layouts={0: CHANNELS_LAST})


def _whole_image(op: ReduceMeanOp | SpreadOp, image: Value) -> Pooling:
    shape = image.shape
    over_image = len(shape) == 4 and set(op.reduced_axes(4)) == {2, 3}
    require(op.mean and over_image, "it is not a mean over height and width")
    require(shape[2] * shape[3] <= 4096, "a float32 sum this long would drift")
    result = dense((*shape[:2], 1, 1), CHANNELS_LAST)
    return Pooling(_AVERAGE, described(image, CHANNELS_LAST), result, shape[2:], (1, 1), (0, 0))


@rule(ReduceMeanOp)
def global_mean(op: ReduceMeanOp, step: Step, options: Options) -> Kernel:
    return kernel(_whole_image(op, step.inputs[0]).forward(), input_layouts={0: CHANNELS_LAST})


@rule(SpreadOp)
def global_mean_backward(op: SpreadOp, step: Step, options: Options) -> Kernel:
    primitive = _whole_image(op, step.outputs[0]).backward()
    layouts = {0: plain(step.inputs[0].shape)}
    return kernel(primitive, input_layouts=layouts, output_layouts={0: CHANNELS_LAST})
