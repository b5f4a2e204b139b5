"""ONNX's convolution, pooling, resizing, normalisation and dropout."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOATS, floating, widened
from hetu_bn.core.shapes import Shape, axis_index, axis_indices, is_known
from hetu_bn.graph.node import Op
from hetu_bn.interop.model import variable
from hetu_bn.onnx.reader import Call
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import oneslike_op
from hetu_bn.ops.math import functions as arithmetic
from hetu_bn.ops.math.reduction import reduce_mean_op
from hetu_bn.ops.math.unary import rsqrt_op, sqrt_op
from hetu_bn.ops.nn import functions as layers
from hetu_bn.ops.nn.convolution import conv_transpose_op
from hetu_bn.ops.nn.dropout import DropoutOp
from hetu_bn.ops.nn.pooling import AvgPool2dOp, MaxPool2dOp, avg_pool_op, pool
from hetu_bn.ops.nn.resize import COORDINATES, ROUNDINGS, Method, ResampleOp
from hetu_bn.ops.nn.window import Pair, Window, make_window, sizes
from hetu_bn.ops.norm import normalization
from hetu_bn.ops.norm.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.norm.group_norm import group_normalization_op
from hetu_bn.ops.norm.normalization import batch_norm_with_stats_op
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import as_type, rank_of, shape_of, sizes_of
from hetu_bn.ops.shape.reshaping import AlongAxisOp
from hetu_bn.ops.shape.slicing import pad_op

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
    return layers.convolution(x, weight, next(iter(bias), None), window, call.get("group", 1))


def _conv_transpose(call: Call) -> Op:
    kernel = _kernel(call, call.node(1))
    window = _window(call, len(kernel))
    padding, extra = window.padding, _per_axis(call, "output_padding", len(kernel), 0)
    if call.get("output_shape") or isinstance(padding, str):
        totals = _total_padding(call, window, kernel, extra)
        # Extra outputs that no padding can produce are added at the end of the axis.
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
    window = _window(call, len(call.get("kernel_shape")), pools=True)
    kernel = sizes("kernel_shape", call.get("kernel_shape"))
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
    if counted and window.ceil_mode and max(window.dilation) > 1:
        # ONNX's reference leaves out what lies beyond the padding here, and its test counts it.
        fits = all(axis.end == axis.high for axis in window.resolve(shape_of(x), kernel))
        require(fits, "count_include_pad is ambiguous with both ceil_mode and dilations")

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


def _columns_to_image(call: Call) -> Op:
    x, image, kernel = call.node(), call.sizes("image_shape", 1), call.integers("block_shape", 2)
    count = len(kernel)
    pads = _per_axis(call, "pads", 2 * count, 0)
    strides, gaps = (_per_axis(call, name, count, 1) for name in ("strides", "dilations"))
    sizes = [size + sum(pads[axis::count]) for axis, size in enumerate(image)]
    leading = [sizes_of(x)[0], sizes_of(x)[1] // math.prod(kernel)]

    def columns(padded: Op) -> Op:
        for axis in reversed(range(count)):
            offsets = shapes.arange(0, kernel[axis] * gaps[axis], gaps[axis])
            starts = shapes.arange(0, sizes[axis] - (kernel[axis] - 1) * gaps[axis], strides[axis])
            padded = shapes.taken(padded, 2 + axis, offsets[:, None] + starts)
        rank = rank_of(padded)
        return shapes.reshaped(
            padded.transpose(0, 1, *range(2, rank, 2), *range(3, rank, 2)), sizes_of(x)
        )

    y = shapes.written(shapes.filled([*leading, *sizes], 0, x.dtype), x, columns, accumulate=True)
    return shapes.padded(
        y, [(0, 0)] * 2 + [(-pads[i], -pads[count + i]) for i in range(count)], "constant"
    )


def _normalized_axes(call: Call) -> range:
    call.ignore("stash_type")  # our statistics are float64
    rank = rank_of(call.node())
    return range(axis_index(call.get("axis", -1), rank), rank)


def _layer_norm(call: Call) -> list[Op]:
    x, axes, eps = call.node(), _normalized_axes(call), call.get("epsilon", 1e-5)
    wide = as_type(x, widened(x.dtype))
    mean = wide.mean(axes, True)
    statistics = mean, rsqrt_op(((wide - mean) ** 2).mean(axes, True) + eps)
    y = normalization.layer_norm(x, axes, call.node(1), call.optional(2), eps)
    return [y, *(as_type(each, FLOAT32) for each in statistics)]


def _rms_norm(call: Call) -> Op:
    x, scale = call.nodes()
    y = normalization.rms_norm(x, _normalized_axes(call), scale, call.get("epsilon", 1e-5))
    return as_type(y, scale.dtype)


def _group_norm(call: Call) -> Op:
    call.ignore("stash_type")
    (x, scale, bias), groups = call.nodes(), call.get("num_groups")
    if call.scope.opset < 21:  # one scale and one bias for each group
        owners = np.arange(channels := shapes.fixed_size(x, 1)) * groups // channels
        scale, bias = scale[owners], bias[owners]
    return group_normalization_op(x, groups, scale, bias, call.get("epsilon", 1e-5))


def _instance_norm(call: Call) -> Op:
    x, scale, bias = call.nodes()
    return normalization.instance_norm(x, scale, bias, call.get("epsilon", 1e-5))


def _lp_norm(call: Call) -> Op:
    x = call.node()
    length = arithmetic.norm(x, call.get("p", 2), [call.get("axis", -1)], True)
    return as_type(x / (length + (length == 0)), x.dtype)


def _mean_variance_norm(call: Call) -> Op:
    x, axes = call.node(), call.get("axes", [0, 2, 3])
    centred = x - x.mean(axes, True)
    return centred / (
        sqrt_op((centred * centred).mean(axes, True)) + float(call.get("epsilon", 1e-9))
    )


def _local_response_norm(call: Call) -> Op:
    x, size = as_type(call.node(), widened(call.node().dtype)), call.get("size")
    alpha, beta, bias = call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)
    squares = shapes.reshaped(
        x * x, [sizes_of(x)[0], 1, sizes_of(x)[1], math.prod(sizes_of(x)[2:])]
    )
    margins = [((size - 1) // 2, size // 2), (0, 0)]
    means = avg_pool_op(squares, (size, 1), stride=1, padding=margins)
    y = x * (shapes.reshaped(means, sizes_of(x)) * alpha + bias) ** -beta
    return as_type(y, call.node().dtype)


def _resize(call: Call) -> Op:
    x, scope = call.node(), call.scope
    call.ignore("extrapolation_value")  # for tf_crop_and_resize
    method = Method(*(call.get(name, default) for name, default in Method()._asdict().items()))
    if scope.opset < 11:
        method = method._replace(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for setting, choices in [
        (method.mode, ("nearest", "linear", "cubic")),
        (method.coordinate_transformation_mode, COORDINATES),
        (method.nearest_mode, ROUNDINGS),
        (method.keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")),
    ]:
        require(setting in choices, f"{setting!r} is not supported")
    require(method.mode == "nearest" or x.dtype in FLOATS, "integers take only mode 'nearest'")
    factors, old = call.sizes("scales", 1 if scope.opset < 11 else 2), sizes_of(x)
    axes = axis_indices(call.get("axes", range(len(old))), len(old))
    targets = dict(zip(axes, factors or call.sizes("sizes", 3), strict=True))
    if factors:
        targets = {axis: factor for axis, factor in targets.items() if factor != 1} or targets
    elif scope.batch and targets.get(0) == scope.batch[0] and shapes.is_free(old[:1]):
        targets[0] = old[0]
    settings = {"along": tuple(targets), "by_factors": bool(factors), "method": method}
    return ResampleOp.of(list(targets.values()), x, **settings)


def _dropout(call: Call) -> list[Op]:
    call.ignore("seed")  # the executor's seed decides, as its mode does for training_mode
    x, ratio = call.node(), call.number("ratio", 1, 0.5)
    if not ratio:
        return [x, oneslike_op(x) != 0]
    if call.has(2) and not call.is_known(2):
        warnings.warn("Dropout follows the run's mode, not the fed training_mode", stacklevel=1)
    require(0 < ratio < 1, "ratio must be at least 0, and below 1")
    y = layers.dropout(x, ratio)
    return [y, DropoutOp(oneslike_op(x), y.inputs[1]) != 0]


RULES: dict[str, Callable[[Call], Op | list[Op]]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Col2Im": _columns_to_image,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "GlobalAveragePool": _global_average_pool,
    "GlobalMaxPool": lambda call: call.node().max(range(2, rank_of(call.node())), True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "MaxPool": _max_pool,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "Resize": _resize,
    "Upsample": _resize,
}
