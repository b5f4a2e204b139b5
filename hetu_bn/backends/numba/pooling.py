"""Max, average and adaptive average pooling in float32."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.jit import pooling
from cpu_links.jit.pooling import Spans
from hetu_bn.backends.base import require
from hetu_bn.backends.numba.common import BACKEND
from hetu_bn.backends.steps import NO_KERNEL, Offer, Options, Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.kernels.convolution import Axis
from hetu_bn.kernels.native import chain
from hetu_bn.ops.nn.pooling import (
    AdaptiveAvgPoolGradientOp,
    AdaptivePoolingPass,
    AvgPool2dGradientOp,
    AvgPoolingPass,
    MaxPool2dGradientOp,
    MaxPool2dOp,
    PoolingPass,
    bins,
    counts,
)
from hetu_bn.ops.nn.window import channels_last


def _sliding(axis: Axis, with_padding: bool) -> Spans:
    starts = np.arange(axis.output) * axis.stride - axis.low
    first = starts + np.maximum(-(starts // axis.dilation), 0) * axis.dilation
    return Spans(
        axis.size, first, counts([axis], False), axis.dilation, counts([axis], with_padding)
    )


def _adaptive(size: int, count: int) -> Spans:
    first, last = np.array(bins(size, count)).T
    return Spans(size, first, last - first, 1, last - first)


@BACKEND.rule(MaxPool2dOp, MaxPool2dGradientOp, AvgPoolingPass, AdaptivePoolingPass)
def pool(op: PoolingPass | AdaptivePoolingPass, step: Step, options: Options) -> Offer:
    tensors, threads = (*step.inputs, *step.outputs), options.threads
    require(all(x.dtype == FLOAT32 and 0 < x.size < 2**31 * x.shape[0] for x in tensors), NO_KERNEL)
    spreads = isinstance(op, AvgPool2dGradientOp | AdaptiveAvgPoolGradientOp)
    image, order = tensors[-1 if spreads else 0].shape, channels_last(len(tensors[0].shape))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        if isinstance(op, AdaptivePoolingPass):
            windows, gaps = list(map(_adaptive, image[2:], op.pooled(image))), [1] * len(image[2:])
        else:
            axes, counted = op.axes(image), isinstance(op, AvgPoolingPass) and op.count_include_pad
            windows = [_sliding(axis, counted) for axis in axes]
            gaps = [axis.dilation // math.gcd(axis.stride, axis.dilation) for axis in axes]
        if not (spreads or isinstance(op, MaxPool2dGradientOp)):
            action: pooling.Action = "max" if isinstance(op, MaxPool2dOp) else "mean"
            return pooling.bind(action, windows, [*inputs, *outputs], threads)
        readers = list(map(Spans.reversed, windows, gaps))
        if spreads:
            return pooling.bind("shares", readers, [*inputs, *outputs], threads)
        winners = pooling.bind("winner", windows, [inputs[0], scratch], threads)
        return chain(
            [winners, pooling.bind("won", readers, [inputs[1], *outputs, scratch], threads)]
        )

    layouts = dict.fromkeys(range(len(step.inputs)), order)
    return Offer(bind, "windows", layouts, {0: order}, sum(dy.nbytes for dy in step.inputs[1:]))
