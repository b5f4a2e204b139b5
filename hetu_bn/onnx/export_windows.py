"""Convolution and pooling in ONNX's ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from hetu_bn.core.errors import OnnxError
from hetu_bn.core.shapes import Shape, is_known
from hetu_bn.graph.node import Op
from hetu_bn.kernels.convolution import Axis
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.nn.convolution import Conv2dOp, ConvTransposeOp
from hetu_bn.ops.nn.pooling import AdaptiveAvgPoolOp, AvgPool2dOp, MaxPool2dOp, PoolingPass
from hetu_bn.ops.nn.window import Window, per_axis


def _steps(axes: Sequence[Axis]) -> dict[str, Any]:
    steps = {"strides": [axis.stride for axis in axes]}
    if any(axis.dilation != 1 for axis in axes):
        steps["dilations"] = [axis.dilation for axis in axes]
    return steps


def _pads(axes: Sequence[Axis]) -> Shape:
    """With ceil mode as more padding: runtimes differ on a last window that starts too late."""
    return (*(axis.low for axis in axes), *(axis.high + axis.slack for axis in axes))


def _pad(w: Writer, node: Op, x: str, pads: str, fill: float) -> str:
    spatial = w.constant(range(2, w.rank(node)))
    return w.emit("Pad", x, pads, w.constant(fill, node.dtype), spatial)


def _same_pads(w: Writer, x: Op, window: Window, axes: Sequence[Axis]) -> str:
    """The "same" padding of the size that the runtime meets. `auto_pad` may refuse dilations."""
    last = w.emit("Sub", w.shape_of(x, start=2), w.constant(1))
    spare = w.emit("Mod", last, w.constant([axis.stride for axis in axes]))
    total = w.emit("Sub", w.constant([axis.reach - 1 for axis in axes]), spare)
    total = w.emit("Max", total, w.constant(0))
    less = w.emit("Div", total, w.constant(2))
    margins = [less, w.emit("Sub", total, less)]
    return w.emit("Concat", *margins[:: 1 if window.padding == "same" else -1], axis=0)


def _conv(w: Writer, node: Conv2dOp) -> str:
    (x, *others), (image, weight, *_) = w.operands(node), node.inputs
    axes = node.window.resolve(w.shapes[image], w.shapes[weight][2:])
    attributes = _steps(axes)
    if is_known(_pads(axes)):
        attributes["pads"] = _pads(axes)
    elif is_known(w.shapes[weight][2:]):
        x = _pad(w, node, x, _same_pads(w, image, node.window, axes), 0)
    else:
        attributes["auto_pad"] = "SAME_UPPER" if node.window.padding == "same" else "SAME_LOWER"
    return w.emit("Conv", x, *others, group=node.groups, **attributes)


def _conv_transpose(w: Writer, node: ConvTransposeOp) -> str:
    count, window = w.rank(node) - 2, node.window
    extra, kernel = per_axis(node.output_padding, count), w.shapes[node.inputs[1]][2:]
    if isinstance(window.padding, str):
        # Every output of size * stride has the same padding, so take that of size 1.
        axes = window.resolve((1, 1, *per_axis(window.stride, count)), kernel)
        extra = tuple(max(axis.stride - axis.reach, 0) for axis in axes)
    else:
        axes = window.resolve(w.shapes[node], kernel)
    if not is_known(_pads(axes)):
        raise node.error(OnnxError, 'with padding="same", the size of its filter must be known')
    x, *others = w.operands(node)
    # Runtimes refuse an output padding of a stride or more, so zeros after x make up for it.
    more = [max(-(axis.high // axis.stride), 0) for axis in axes]
    if any(more):
        x = _pad(w, node, x, w.constant([0] * count + more), 0)
    high = [axis.high + n * axis.stride for axis, n in zip(axes, more, strict=True)]
    margins = {"pads": [*(axis.low for axis in axes), *high], "output_padding": extra}
    return w.emit("ConvTranspose", x, *others, group=node.groups, **margins, **_steps(axes))


def _pooler(w: Writer, node: PoolingPass, op_type: str) -> Callable[..., str]:
    """A function that pools, with `fill` in the padding and `beyond` where ceil mode reads on."""
    (image,) = node.inputs
    axes = node.axes(w.shapes[image])
    window = {"kernel_shape": [axis.kernel for axis in axes], **_steps(axes)}

    def emit(x: str, fill: float, beyond: float) -> str:
        margins = (*(axis.low for axis in axes), *(axis.high for axis in axes))
        known = is_known(margins)
        pads = w.constant(margins) if known else _same_pads(w, image, node.window, axes)
        slack = w.constant([0] * len(axes) + [axis.slack for axis in axes])
        return w.emit(op_type, _pad(w, node, _pad(w, node, x, pads, fill), slack, beyond), **window)

    return emit


def _pool(w: Writer, node: MaxPool2dOp | AvgPool2dOp) -> str:
    (x,), (image,) = w.operands(node), node.inputs
    axes, is_max = node.axes(w.shapes[image]), isinstance(node, MaxPool2dOp)
    op_type, pads, kernel = "MaxPool" if is_max else "AveragePool", _pads(axes), _kernel(axes)
    counted = isinstance(node, AvgPool2dOp) and node.count_include_pad
    overhangs = any(axis.slack for axis in axes)
    counted = counted and any(axis.low or axis.high for axis in axes)
    fits = is_known(pads) and all(pad < size for pad, size in zip(pads, kernel * 2, strict=True))
    if fits and not (counted and overhangs):
        mode = {} if is_max else {"count_include_pad": int(counted)}
        return w.emit(op_type, x, kernel_shape=kernel, pads=pads, **_steps(axes), **mode)
    # Runtimes refuse such padding, or would count it wrongly, so it becomes part of the input.
    pooled = _pooler(w, node, op_type)
    if is_max:
        return pooled(x, -math.inf, -math.inf)
    one = numpy_helper.from_array(np.ones(1, node.dtype))
    ones = w.emit("ConstantOfShape", w.shape_of(image), value=one)
    return w.emit("Div", pooled(x, 0, 0), pooled(ones, counted, 0))


def _kernel(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.kernel for axis in axes)


def _adaptive_pool(w: Writer, node: AdaptiveAvgPoolOp) -> str:
    (x,), (image,) = w.operands(node), node.inputs
    counts = per_axis(node.output_size, w.rank(node) - 2)
    if set(counts) == {1}:
        return w.emit("GlobalAveragePool", x)
    if is_known(w.shapes[image][2:]) and (sliding := node.sliding(w.shapes[image])):
        strides = sliding["window"].stride
        return w.emit("AveragePool", x, kernel_shape=sliding["kernel"], strides=strides)
    for axis, count in enumerate(counts, 2):
        if count is not None:
            x = _bin_means(w, x, axis, w.shape_of(image, start=axis, end=axis + 1), count)
    return x


def _bin_means(w: Writer, x: str, axis: int, size: str, count: int) -> str:
    """The means over `pooling.bins` of one axis, whose size the runtime tells."""
    along, means = w.constant([axis]), []
    for index in range(count):
        low, high = (w.emit("Mul", size, w.constant(i)) for i in (index, index + 1))
        high = w.emit("Add", high, w.constant(count - 1))
        start, stop = (w.emit("Div", end, w.constant(count)) for end in (low, high))
        means.append(w.emit("ReduceMean", w.emit("Slice", x, start, stop, along), along))
    return w.emit("Concat", *means, axis=axis)


RULES: dict[type[Op], Callable[[Writer, Any], str]] = {
    Conv2dOp: _conv,
    ConvTransposeOp: _conv_transpose,
    MaxPool2dOp: _pool,
    AvgPool2dOp: _pool,
    AdaptiveAvgPoolOp: _adaptive_pool,
}
