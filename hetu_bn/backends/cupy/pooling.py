"""The pooling that cuDNN lacks. These rules are asked after cuDNN's."""

import functools
from collections.abc import Sequence
from typing import Any

from gpu_links.kernels import adaptive_pooling
from hetu_bn.backends.cupy.common import GENERATOR, REFERENCE
from hetu_bn.backends.shared.pooling import max_pooling
from hetu_bn.backends.steps import Offer, Options, Step, plain
from hetu_bn.core.devices import Call
from hetu_bn.ops.nn.pooling import AdaptiveAvgPoolGradientOp, AdaptivePoolingPass, MaxPoolingPass
from hetu_bn.ops.nn.window import channels_last

REFERENCE.rule(MaxPoolingPass)(functools.partial(max_pooling, GENERATOR))


@REFERENCE.rule(AdaptivePoolingPass)
def adaptive(op: AdaptivePoolingPass, step: Step, options: Options) -> Offer:
    (x,), (y,) = step.inputs, step.outputs
    is_last = x.order == channels_last(len(x.shape))
    is_gradient = isinstance(op, AdaptiveAvgPoolGradientOp)
    code = adaptive_pooling.source(x.dtype.name, y.dtype.name, is_gradient)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return adaptive_pooling.bind(code, [*inputs, *outputs], x.shape, y.shape, is_last)

    order = x.order if is_last else plain(x.shape)
    return Offer(bind, "windows", {0: order}, {0: order})
