"""Pooling, and the mean over the spatial axes, which is pooling with one window."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.calls import aligned
from cpu_links.onednn.matmul import matmul
from cpu_links.onednn.memory import dense
from cpu_links.onednn.pooling import MaxPoolingBackward, Mode, Pooling
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import (
    Bindable,
    Extreme,
    described,
    kernel,
    or_reference,
    require_within,
    rule,
)
from hetu_bn.backends.steps import Offer, Options, Step, Value, plain
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import Array
from hetu_bn.kernels.convolution import Axis
from hetu_bn.kernels.native import chain
from hetu_bn.ops.math.reduction import ReduceMeanOp, SpreadOp
from hetu_bn.ops.nn.pooling import (
    AdaptiveAvgPoolOp,
    AdaptivePoolingPass,
    AvgPool2dGradientOp,
    AvgPool2dOp,
    AvgPoolingPass,
    MaxPool2dGradientOp,
    MaxPool2dOp,
    MaxPoolingPass,
    bins,
    counts,
)
from hetu_bn.ops.nn.window import channels_last

_LOWEST, _LARGEST = np.finfo(np.float32).min, float(np.finfo(np.float32).max)


def _problem(mode: Mode, image: Value, axes: Sequence[Axis]) -> Pooling:
    require(counts(axes, with_padding=False).all(), "a window holds nothing but padding")
    order = channels_last(len(image.shape))
    result = dense((*image.shape[:2], *(axis.output for axis in axes)), order)
    window = zip(*((a.kernel, a.stride, a.dilation, a.low, a.end) for a in axes), strict=True)
    return Pooling(mode, described(image, order), result, *window)


def _on_channels_last(primitive: Bindable, step: Step) -> Offer:
    order = channels_last(len(step.outputs[0].shape))
    layouts = dict.fromkeys(range(len(step.inputs)), order)
    return kernel(primitive, input_layouts=layouts, output_layouts={0: order})


@rule(MaxPool2dOp, MaxPool2dGradientOp)
def maximum(op: MaxPoolingPass, step: Step, options: Options) -> Offer:
    x = step.inputs[0]
    problem = _problem(Mode.MAX, x, op.axes(x.shape))
    forward = isinstance(op, MaxPool2dOp)
    fast = _on_channels_last(problem.forward() if forward else MaxPoolingBackward(problem), step)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        call = fast.bind(inputs, outputs, scratch)

        def run() -> None:
            # oneDNN's maximum passes over NaN, and starts from the lowest finite number.
            if not inputs[0].min() > _LOWEST:
                raise Extreme
            call()

        return or_reference(run, op, inputs, outputs)

    return dataclasses.replace(fast, bind=bind)


@rule(AvgPool2dOp, AvgPool2dGradientOp)
def average(op: AvgPoolingPass, step: Step, options: Options) -> Offer:
    forward = isinstance(op, AvgPool2dOp)
    x = step.inputs[0] if forward else step.outputs[0]
    mode = Mode.AVERAGE_WITH_PADDING if op.count_include_pad else Mode.AVERAGE_WITHOUT_PADDING
    problem = _problem(mode, x, op.axes(x.shape))
    return _on_channels_last(problem.forward() if forward else problem.backward(), step)


def _shares(size: int, count: int) -> Array:
    """(count, size): the weight of each element in each of adaptive pooling's means."""
    shares = np.zeros((count, size), np.float32)
    for row, (start, stop) in zip(shares, bins(size, count), strict=True):
        row[start:stop] = 1 / (stop - start)
    return shares


@rule(AdaptivePoolingPass)
def adaptive(op: AdaptivePoolingPass, step: Step, options: Options) -> Offer:
    """Windows of unequal lengths, as one matrix product for each spatial axis."""
    forward = isinstance(op, AdaptiveAvgPoolOp)
    given, wanted = step.inputs[0].shape, step.outputs[0].shape
    matrices, products, starts = [], [], [0]
    for axis in range(2, len(given)):
        old, new = given[axis], wanted[axis]
        outer, inner = given[0] * math.prod(wanted[2:axis]), given[1] * math.prod(given[axis + 1 :])
        matrices.append(_shares(old, new) if forward else _shares(new, old).T.copy())
        result = dense((outer, new, inner))
        products.append(matmul(dense((1, new, old)), dense((outer, old, inner)), None, result))
        if axis < len(given) - 1:  # all results but the last lie in scratch
            starts.append(starts[-1] + aligned(result.nbytes))

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        arrays = [*inputs, *(scratch[start:] for start in starts[:-1]), *outputs]
        rest = None if scratch is None else scratch[starts[-1] :]
        calls = [p.bind([matrices[i], *arrays[i : i + 2]], rest) for i, p in enumerate(products)]

        def run() -> None:
            for call in calls:
                call()
            # A weight of 0 spreads NaN and infinity beyond their windows. Either tensor would tell.
            require_within(_LARGEST, outputs[0] if forward else inputs[0])

        return or_reference(run, op, inputs, outputs)

    layouts = {0: channels_last(len(given))}
    scratch_bytes = starts[-1] + max(product.scratch_bytes for product in products)
    return Offer(bind, products[0].implementation, layouts, layouts, scratch_bytes)


def _whole_image(op: ReduceMeanOp | SpreadOp, image: Value) -> Pooling:
    rank, spatial = len(image.shape), image.shape[2:]
    over_image = 3 <= rank <= 5 and set(op.reduced_axes(rank)) == set(range(2, rank))
    require(op.averages and over_image, "it is not a mean over the spatial axes")
    require(math.prod(spatial) <= 4096, "a float32 sum this long would drift")
    return _problem(Mode.AVERAGE_WITH_PADDING, image, [Axis(n, n, 1, 1, 0, 0) for n in spatial])


@rule(ReduceMeanOp)
def global_mean(op: ReduceMeanOp, step: Step, options: Options) -> Offer:
    (x,) = step.inputs
    primitive = _whole_image(op, x).forward()

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # The float32 sum may overflow where the mean does not.
        check = functools.partial(require_within, _LARGEST, *outputs)
        call = chain([primitive.bind([*inputs, *outputs], scratch), check])
        return or_reference(call, op, inputs, outputs)

    layouts = {0: channels_last(len(x.shape))}
    return Offer(bind, primitive.implementation, layouts, scratch_bytes=primitive.scratch_bytes)


@rule(SpreadOp)
def global_mean_backward(op: SpreadOp, step: Step, options: Options) -> Offer:
    out = step.outputs[0]
    return kernel(
        _whole_image(op, out).backward(),
        input_layouts={0: plain(step.inputs[0].shape)},
        output_layouts={0: channels_last(len(out.shape))},
    )
