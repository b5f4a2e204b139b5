"""Pooling, in whichever of cuDNN's two layouts the input has."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.cudnn.pooling import AVERAGE_WITH_PADDING, AVERAGE_WITHOUT_PADDING, MAX, Pooling
from hetu_bn.backends.base import require
from hetu_bn.backends.cudnn.common import element_of, image_layouts, image_order, rule
from hetu_bn.backends.cudnn.padding import EvenImage
from hetu_bn.backends.cupy.scratch import array_in
from hetu_bn.backends.steps import Offer, Options, Step, Value
from hetu_bn.core.devices import Call
from hetu_bn.kernels.native import chain
from hetu_bn.ops.nn.pooling import (
    AvgPool2dGradientOp,
    AvgPool2dOp,
    AvgPoolingPass,
    MaxPool2dGradientOp,
    MaxPool2dOp,
    PoolingPass,
    counts,
)


class _Problem:
    def __init__(self, op: PoolingPass, step: Step, x: Value) -> None:
        self.step, self.axes = step, op.axes(x.shape)
        require(all(a.dilation == 1 or a.kernel == 1 for a in self.axes), "it has no dilation")
        self.channels_last = step.inputs[0].order == image_order(x.shape, True)
        self.order = image_order(x.shape, self.channels_last)
        self.image = EvenImage(x, self.axes, self.order)

    def pooling(self, mode: int) -> Pooling:
        batch, channels, *_ = self.image.shape
        return Pooling(
            mode, batch, channels, self.image.axes, element_of(self.step), self.channels_last
        )

    def kernel(self, bind: Any, scratch_bytes: int) -> Offer:
        return Offer(bind, "", *image_layouts(self.step, self.channels_last), scratch_bytes)


@rule(MaxPool2dOp, MaxPool2dGradientOp)
def maximum(op: PoolingPass, step: Step, options: Options) -> Offer:
    """Max pooling and its gradient."""
    problem = _Problem(op, step, step.inputs[0])
    pooling, image = problem.pooling(MAX), problem.image

    def forward(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        x, before = image.reading(inputs[0], scratch, -math.inf)
        return chain([*before, pooling.forward(x, outputs[0])])

    def backward(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        x, before = image.reading(inputs[0], scratch, -math.inf)
        dx, after = image.writing(outputs[0], scratch[image.scratch_bytes :])
        y = scratch[2 * image.scratch_bytes :]  # cuDNN wants the maxima, which the step lacks
        passes = pooling.forward(x, y), pooling.backward(x, y, inputs[1], dx)
        return chain([*before, *passes, *after])

    if isinstance(op, MaxPool2dOp):
        return problem.kernel(forward, image.scratch_bytes)
    return problem.kernel(backward, 2 * image.scratch_bytes + step.inputs[1].nbytes)


@rule(AvgPool2dOp, AvgPool2dGradientOp)
def average(op: AvgPoolingPass, step: Step, options: Options) -> Offer:
    """Average pooling and its gradient."""
    is_forward = isinstance(op, AvgPool2dOp)
    problem = _Problem(op, step, step.inputs[0] if is_forward else step.outputs[0])
    image = problem.image
    # cuDNN takes the zeros of a padded copy for pixels, so then we correct its means.
    corrects = image.is_copy and not op.count_include_pad
    whole = op.count_include_pad or corrects
    pooling = problem.pooling(AVERAGE_WITH_PADDING if whole else AVERAGE_WITHOUT_PADDING)

    def correction(source: Any, target: Any) -> Call:
        factors = math.prod(axis.kernel for axis in problem.axes) / counts(problem.axes, False)
        on_device = cuda.cupy().asarray(factors.astype(source.dtype))
        return functools.partial(np.multiply, source, on_device, out=target)

    def forward(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (x, before), (y,) = image.reading(inputs[0], scratch), outputs
        return chain([*before, pooling.forward(x, y), *([correction(y, y)] if corrects else [])])

    def backward(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (dx, after), (dy,), before = image.writing(outputs[0], scratch), inputs, []
        if corrects:
            dy = array_in(scratch[image.scratch_bytes :], dy.shape, dy.dtype, problem.order)
            before = [correction(inputs[0], dy)]
        return chain([*before, pooling.backward(dx, dy, dy, dx), *after])

    if is_forward:
        return problem.kernel(forward, image.scratch_bytes)
    return problem.kernel(
        backward, image.scratch_bytes + (step.inputs[0].nbytes if corrects else 0)
    )
