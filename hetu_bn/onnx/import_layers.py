"""ONNX's convolution, pooling, batch norm and dropout."""

import math
from collections.abc import Callable, Sequence

from hetu_bn.dtypes import floating, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape, is_known
from hetu_bn.onnx.reader import Call, as_type, require, shape_of, variable
from hetu_bn.ops.arguments import integers
from hetu_bn.ops.basic import oneslike_op
from hetu_bn.ops.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.convolution import conv2d_add_bias_op, conv2d_op
from hetu_bn.ops.dropout import dropout_op
from hetu_bn.ops.normalization import batch_norm_with_stats_op
from hetu_bn.ops.pooling import avg_pool2d_op, max_pool2d_op
from hetu_bn.ops.reduction import reduce_mean_op
from hetu_bn.ops.reshaping import AlongAxisOp
from hetu_bn.ops.sized import SamePadding, SamePadOp
from hetu_bn.ops.slicing import pad_op

_NONE = (0, 0)


class _Window:
    """A node's window over x. Our kernels pad evenly, so whatever is uneven is padded first."""

    def __init__(self, call: Call, x: Op, kernel: Sequence[int]) -> None:
        require(len(kernel) == 2, f"only 2-D is supported, not {len(kernel)}-D")
        require(is_known(tuple(kernel)), "the kernel's size must be known")
        self.kernel = integers("kernel_shape", kernel, 1)
        self.stride = integers("strides", call.get("strides", (1, 1)), 1)
        self.dilation = integers("dilations", call.get("dilations", (1, 1)), 1)
        pads = integers("pads", call.get("pads", _NONE * 2), 0)
        lengths = len(self.stride), len(self.dilation), len(pads)
        require(lengths == (2, 2, 4), "strides, dilations and pads must suit 2-D")
        self.begin, self.end = pads[:2], pads[2:]
        self.same: SamePadding | None = None  # padding that has to wait for the image's size
        self.overhang: Shape = _NONE  # beyond the padding, to round the output's size up

        sizes = x.static_shapes[0][2:] if x.static_shapes else (FREE, FREE)
        require(len(sizes) == 2, "the input must have rank 4")
        mode, rounds_up = call.get("auto_pad", "NOTSET"), call.get("ceil_mode", 0)
        require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad is {mode!r}")
        require(mode == "NOTSET" or not any(pads), "pads and auto_pad exclude each other")
        if mode.startswith("SAME"):
            reach = tuple((k - 1) * gap + 1 for k, gap in zip(kernel, self.dilation, strict=True))
            same = SamePadding(reach, self.stride, mode == "SAME_LOWER")
            if is_known(sizes) or self.stride == (1, 1):
                self.begin, self.end = same.margins(sizes if is_known(sizes) else (1, 1))
            else:
                self.same = same
        elif rounds_up and mode == "NOTSET":
            self.overhang = tuple(map(self._overhang, range(2), sizes))

    def _overhang(self, axis: int, size: int) -> int:
        kernel, stride, end = self.kernel[axis], self.stride[axis], self.end[axis]
        most = min(stride - 1, kernel - 1 - end)  # no window may start past the image
        spare = 0 if size is FREE else (self.begin[axis] + size + end + most - kernel) % stride
        return max(most - spare, 0)

    def padded(self, x: Op, fill: float, even: Shape) -> Op:
        """x with all of its padding but `even`, and without the overhang."""
        if self.same is not None:
            return SamePadOp(x, padding=self.same, fill=fill)
        pairs = zip(self.begin, self.end, even, strict=True)
        return _padded(x, [(before - n, after - n) for before, after, n in pairs], fill)

    def overhung(self, x: Op, fill: float) -> Op:
        return _padded(x, [(0, n) for n in self.overhang], fill)

    @property
    def even(self) -> Shape:
        return tuple(map(min, self.begin, self.end))


def _padded(x: Op, pairs: Sequence[tuple[int, int]], fill: float) -> Op:
    return pad_op(x, pairs, constant_values=fill) if any(map(any, pairs)) else x


def _conv(call: Call) -> Op:
    x, weight, *bias = call.nodes()
    kernel = tuple(call.get("kernel_shape") or shape_of(weight)[2:])
    if weight.static_shapes:
        require(kernel == shape_of(weight)[2:], "kernel_shape differs from the filter's shape")
    window = _Window(call, x, kernel)
    convolve: Callable[..., Op] = conv2d_add_bias_op if bias else conv2d_op
    inputs = window.padded(x, 0, window.even), weight, *bias
    groups = call.get("group", 1)
    return convolve(*inputs, window.even, window.stride, dilation=window.dilation, groups=groups)


def _pooling_window(call: Call) -> _Window:
    window = _Window(call, call.node(), call.get("kernel_shape"))
    require(window.dilation == (1, 1), "dilations are not supported")
    return window


def _max_pool(call: Call) -> Op:
    call.ignore("storage_order")  # of the indices, which we do not give
    x, window = call.node(), _pooling_window(call)
    padded = window.padded(as_type(x, floating(x.dtype)), -math.inf, window.even)
    height, width = window.kernel
    y = max_pool2d_op(window.overhung(padded, -math.inf), height, width, window.even, window.stride)
    return as_type(y, x.dtype)


def _average_pool(call: Call) -> Op:
    x, window = call.node(), _pooling_window(call)
    counts_padding = bool(call.get("count_include_pad", 0))
    height, width = window.kernel

    def average(image: Op, fill: float, even: Shape) -> Op:
        whole = window.overhung(window.padded(image, fill, even), 0)
        return avg_pool2d_op(whole, height, width, even, window.stride)

    y = average(x, 0, window.even)
    is_padded = window.same or any(window.begin + window.end)
    if any(window.overhang) or (is_padded and not counts_padding):
        # Ours divides by the whole window; this is the share of each window that counts.
        return y / average(oneslike_op(x), float(counts_padding), _NONE)
    return y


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
    "Dropout": _dropout,
    "GlobalAveragePool": _global_average_pool,
    "MaxPool": _max_pool,
}
