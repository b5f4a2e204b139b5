"""ONNX's convolution, pooling, batch norm and dropout."""

import dataclasses
import math
from collections.abc import Callable

from hetu_bn.dtypes import floating, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, is_known
from hetu_bn.onnx.reader import Call, as_type, require, shape_of, variable
from hetu_bn.ops.basic import oneslike_op
from hetu_bn.ops.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.convolution import conv_transpose_op, convolve
from hetu_bn.ops.dropout import dropout_op
from hetu_bn.ops.normalization import batch_norm_with_stats_op
from hetu_bn.ops.pooling import AvgPool2dOp, MaxPool2dOp, pool
from hetu_bn.ops.reduction import reduce_mean_op
from hetu_bn.ops.reshaping import AlongAxisOp
from hetu_bn.ops.slicing import pad_op
from hetu_bn.ops.window import Pair, Window, make_window, sizes

_SAME = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _per_axis(call: Call, name: str, count: int, default: int) -> Shape:
    values = tuple(call.get(name, (default,) * count))
    require(len(values) == count, f"{name} must have {count} entries, got {list(values)}")
    return values


def _window(call: Call, axes: int, pools: bool = False) -> Window:
    require(1 <= axes <= 3, f"only 1-D to 3-D is supported, not {axes}-D")
    if known := call.node().static_shapes:
        require(len(known[0]) == axes + 2, f"the input must have rank {axes + 2}")
    pads, mode = _per_axis(call, "pads", 2 * axes, 0), call.get("auto_pad", "NOTSET")
    require(mode in ("NOTSET", "VALID", *_SAME), f"auto_pad is {mode!r}")
    require(mode == "NOTSET" or not any(pads), "pads and auto_pad exclude each other")
    window = make_window(
        list(zip(pads[:axes], pads[axes:], strict=True)),
        _per_axis(call, "strides", axes, 1),
        _per_axis(call, "dilations", axes, 1),
        pools and bool(call.get("ceil_mode", 0)) and mode == "NOTSET",
    )
    return dataclasses.replace(window, padding=_SAME.get(mode, window.padding))


def _kernel(call: Call, weight: Op) -> Shape:
    kernel = tuple(call.get("kernel_shape") or shape_of(weight)[2:])
    if weight.static_shapes:
        require(kernel == shape_of(weight)[2:], "kernel_shape differs from the filter's shape")
    return kernel


def _conv(call: Call) -> Op:
    x, weight, *bias = call.nodes()
    window = _window(call, len(_kernel(call, weight)))
    return convolve(x, weight, next(iter(bias), None), window, call.get("group", 1))


def _conv_transpose(call: Call) -> Op:
    kernel = _kernel(call, call.node(1))
    window = _window(call, len(kernel))
    padding, extra = window.padding, _per_axis(call, "output_padding", len(kernel), 0)
    if call.get("output_shape") or isinstance(padding, str):
        totals = _total_padding(call, window, kernel, extra)
        # What no padding could give goes at the high end.
        extra = tuple(n - min(total, 0) for n, total in zip(extra, totals, strict=True))
        halves = [(max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in totals]
        padding = tuple((a, b) if window.padding == "same" else (b, a) for a, b in halves)
    return conv_transpose_op(
        *call.nodes(),
        stride=window.stride,
        padding=padding,
        output_padding=extra,
        dilation=window.dilation,
        groups=call.get("group", 1),
    )


def _total_padding(call: Call, window: Window, kernel: Shape, extra: Shape) -> list[int]:
    """By axis, what cuts a transposed convolution to `output_shape`, or else to size * stride."""
    require(is_known(kernel), "the kernel's size must be known")
    spans = zip(kernel, window.dilation, window.stride, extra, strict=True)
    totals = [(size - 1) * gap + 1 + n - step for size, gap, step, n in spans]
    if not call.get("output_shape"):
        return totals
    given, wanted = shape_of(call.node())[2:], _per_axis(call, "output_shape", len(kernel), 0)
    require(is_known(given), "output_shape needs an input whose size is known")
    lengths = zip(totals, given, window.stride, wanted, strict=True)
    return [total + size * step - length for total, size, step, length in lengths]


def _pooling_window(call: Call) -> tuple[Shape, Window, list[Pair]]:
    """The kernel, the window, and the padding that is too wide for pooling and goes first."""
    kernel = sizes("kernel_shape", call.get("kernel_shape"))
    window = _window(call, len(kernel), pools=True)
    if isinstance(window.padding, str):
        return kernel, window, []
    kept, excess = [], []
    for (low, high), size, gap in zip(window.padding, kernel, window.dilation, strict=True):
        most = (size - 1) * gap
        kept.append((min(low, most), min(high, most)))
        excess.append((max(low - most, 0), max(high - most, 0)))
    if not any(map(any, excess)):
        return kernel, window, []
    return kernel, dataclasses.replace(window, padding=tuple(kept)), excess


def _max_pool(call: Call) -> Op:
    call.ignore("storage_order")  # of the indices, which we do not give
    x, (kernel, window, excess) = call.node(), _pooling_window(call)
    image = as_type(x, floating(x.dtype))
    if excess:
        image = pad_op(image, excess, constant_values=-math.inf)
    return as_type(pool(MaxPool2dOp, image, kernel, window), x.dtype)


def _average_pool(call: Call) -> Op:
    counted = bool(call.get("count_include_pad", 0))
    x, (kernel, window, excess) = call.node(), _pooling_window(call)

    def average(image: Op) -> Op:
        padded = pad_op(image, excess) if excess else image
        return pool(AvgPool2dOp, padded, kernel, window, count_include_pad=counted)

    return average(x) / average(oneslike_op(x)) if excess and not counted else average(x)


def _global_average_pool(call: Call) -> Op:
    x = call.node()
    return reduce_mean_op(x, range(2, len(shape_of(x))), keepdims=True)


def _batch_norm(call: Call) -> list[Op]:
    require(call.get("spatial", 1), "spatial=0 is not supported")
    x, scale, bias = map(call.node, range(3))
    eps, weight = call.get("epsilon", 1e-5), 1 - call.get("momentum", 0.9)
    # Before opset 14, training showed only in the number of outputs.
    trains = call.get("training_mode", any(call.outputs[1:]))
    training = False if call.scope.freeze_batch_norm else True if trains else None
    stored = call.is_known(3) and call.is_known(4)
    if stored:
        # Never shared: exporters merge statistics that merely happen to be equal.
        mean, var = (_statistic(call, index) for index in (3, 4))
    else:
        mean, var = call.node(3), call.node(4)
    if not stored and not training:
        vectors = (AlongAxisOp(vector, x, axis=1) for vector in (mean, var, bias, scale))
        centre, spread, offset, gain = vectors
        return [batch_norm_with_stats_op(x, centre, spread, offset, gain, eps), mean, var]
    y = batch_normalization_op(
        x,
        scale,
        bias,
        weight,
        eps,
        training=training,
        running_mean=mean if stored else None,
        running_var=var if stored else None,
        unbiased_running_var=False,
        name=call.name,
    )
    if not trains:
        return [y]
    blends = (
        as_type(old * (1 - weight) + new * weight, call.node(index).dtype)
        for index, old, new in [(3, mean, y.save_mean), (4, var, y.save_var)]
    )
    return [y, *blends]


def _statistic(call: Call, index: int) -> Op:
    dtype = widened(call.node().dtype)
    return variable(call.inputs[index], call.array(index), dtype, trainable=False)


def _dropout(call: Call) -> Op:
    call.ignore("seed")  # the executor's seed decides, as its mode does for training_mode
    ratio = call.number("ratio", 1, 0.5)
    return dropout_op(call.node(), 1 - ratio) if ratio else call.node()


RULES: dict[str, Callable[[Call], Op | list[Op]]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "GlobalAveragePool": _global_average_pool,
    "MaxPool": _max_pool,
}
