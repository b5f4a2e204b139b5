"""Max, average and adaptive average pooling in 1 to 3 spatial axes.

The classes with `2d` in their names serve every rank: a class's name is its public `op_type`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array, DType, floating
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels.convolution import Axis
from hetu_bn.ops.base.arguments import bad_argument, flag, integer
from hetu_bn.ops.base.constants import is_integral
from hetu_bn.ops.math.reduction import reduce_mean_op
from hetu_bn.ops.nn.integer_pooling import IntegerMaxPoolOp
from hetu_bn.ops.nn.window import (
    Index,
    Padding,
    Sizes,
    Window,
    make_window,
    per_axis,
    sizes,
    spatial_axes,
    taps,
)


class _Pooling(Builtin):
    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(super().output_dtypes()[0]),)

    def sibling(self, kind: type["_Pooling"], *inputs: Op) -> Op:
        return kind(*inputs, **self.attributes)


def _require_pixels(x: Shape) -> None:
    if any(size < 1 for size in x[2:]):
        raise ShapeError(f"no spatial axis of the input may be empty, got shape {x}")


class PoolingPass(_Pooling):
    """The base of pooling with a sliding window, and of its gradients."""

    is_heavy = True
    window: Window
    kernel: Shape

    def axes(self, x: Shape) -> list[Axis]:
        """The window along each spatial axis of an input of this shape."""
        return self.window.resolve(x, self.kernel)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x = input_shapes[0]
        _require_pixels(x)
        return (*x[:2], *(axis.output for axis in self.axes(x)))

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self._spelled_out(input_shapes[0])

    def _spelled_out(self, x: Shape) -> Op:
        """So that a back end's rule sees one spelling of each setting."""
        kernel, window = per_axis(self.kernel, len(x) - 2), self.window.spelled_out(x, self.kernel)
        return self.respelled(kernel=kernel, window=window)


class MaxPoolingPass(PoolingPass):
    """The base of max pooling and its derivatives."""

    def _winners(self, x: Array) -> Iterator[tuple[Index, Index, Array]]:
        """For each tap: its outputs, its pixels, and which of those are their window's maximum.

        As in PyTorch, that is the window's last NaN, or else the first of its largest values.
        """
        axes = self.axes(x.shape)
        places = list(taps(axes))
        shape = (*x.shape[:2], *(axis.output for axis in axes))
        best = np.full_like(x, -math.inf, floating(x.dtype), shape=shape)
        winner = np.full_like(best, -1, np.int32)
        for number, (_, outputs, pixels) in enumerate(places):
            values = x[pixels]
            wins = (values > best[outputs]) | np.isnan(values) | (winner[outputs] < 0)
            best[outputs] = np.where(wins, values, best[outputs])
            winner[outputs] = np.where(wins, number, winner[outputs])
        for number, (_, outputs, pixels) in enumerate(places):
            yield outputs, pixels, winner[outputs] == number


class MaxPool2dOp(MaxPoolingPass):
    """The largest value of each window, in 1 to 3 spatial axes."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(MaxPool2dGradientOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = -math.inf
        for _, outputs, pixels in taps(self.axes(x.shape)):
            best, values = out[outputs], x[pixels]
            # Not np.maximum, which may take either of 0.0 and -0.0.
            best[...] = np.where((values > best) | np.isnan(values), values, best)


class MaxPool2dGradientOp(MaxPoolingPass):
    """Sends each window's gradient to the place of its maximum. Inputs: x, dy."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, self.sibling(MaxPool2dGatherOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array, grad: Array) -> None:
        out[...] = 0
        for outputs, pixels, wins in self._winners(x):
            out[pixels] += np.where(wins, grad[outputs], 0)


class MaxPool2dGatherOp(MaxPoolingPass):
    """The second input at the places where the first has its maxima."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, self.sibling(MaxPool2dGradientOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array, values: Array) -> None:
        out[...] = 0
        for outputs, pixels, wins in self._winners(x):
            out[outputs] = np.where(wins, values[pixels], out[outputs])


def counts(axes: Sequence[Axis], with_padding: bool, like: Any = None) -> Array:
    """How many elements each window holds. What ceil mode adds beyond the padding never counts.

    The result lies on the device of the array `like`, or else on the host.
    """
    total = np.zeros((), np.int64, like=like) + 1  # CuPy has no np.ones(like=)
    for axis in axes:
        starts = np.arange(axis.output, like=like)[:, None] * axis.stride - axis.low
        places = starts + np.arange(axis.kernel, like=like) * axis.dilation
        low, high = (axis.low, axis.high) if with_padding else (0, 0)
        total = total[..., None] * ((places >= -low) & (places < axis.size + high)).sum(1)
    return total


class AvgPoolingPass(PoolingPass):
    """The base of average pooling and its gradient."""

    count_include_pad: bool

    def _divisors(self, axes: Sequence[Axis], like: Array) -> Any:
        if self.count_include_pad and all(axis.end == axis.high for axis in axes):
            return math.prod(axis.kernel for axis in axes)
        return counts(axes, self.count_include_pad, like).astype(like.dtype)

    def _whole_windows(self, x: Shape) -> tuple[Window, Array] | None:
        """Libraries count all of the padding or none, but ceil mode's overhang is not to count.

        Where that matters: the window with the overhang as padding, and the factors to correct it.
        """
        axes = self.axes(x)
        if not self.count_include_pad or all(axis.end == axis.high for axis in axes):
            return None
        pairs = tuple((axis.low, axis.end) for axis in axes)
        stride, dilation = zip(*((axis.stride, axis.dilation) for axis in axes), strict=True)
        factors = math.prod(axis.kernel for axis in axes) / counts(axes, True)
        return Window(pairs, stride, dilation), factors


class AvgPool2dOp(AvgPoolingPass):
    """The mean of each window, in 1 to 3 spatial axes."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AvgPool2dGradientOp, output_grad, self.inputs[0])]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if (whole := self._whole_windows(input_shapes[0])) is None:
            return self._spelled_out(input_shapes[0])
        return self.variant(window=whole[0]) * whole[1]

    def evaluate(self, out: Array, x: Array) -> None:
        axes = self.axes(x.shape)
        out[...] = 0
        for _, outputs, pixels in taps(axes):
            out[outputs] += x[pixels]
        out /= self._divisors(axes, out)


class AvgPool2dGradientOp(AvgPoolingPass):
    """Spreads each window's gradient over the window. Inputs: dy, and x for its shape."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AvgPool2dOp, output_grad), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if (whole := self._whole_windows(shape)) is None:
            return self._spelled_out(shape)
        grad, x = self.inputs
        return self.variant([grad * whole[1], x], window=whole[0])

    def evaluate(self, out: Array, grad: Array) -> None:
        axes = self.axes(out.shape)
        shares = grad / self._divisors(axes, out)
        out[...] = 0
        for _, outputs, pixels in taps(axes):
            out[pixels] += shares[outputs]


def bins(size: int, count: int) -> list[tuple[int, int]]:
    """Where each of adaptive pooling's `count` windows starts and stops along an axis."""
    return [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


class AdaptivePoolingPass(_Pooling):
    """The base of adaptive average pooling and its gradient."""

    output_size: tuple[int | None, ...]  # None keeps the input's size

    def pooled(self, x: Shape) -> Shape:
        """The output's spatial sizes, for an input of this shape."""
        wanted = per_axis(self.output_size, spatial_axes(x, len(self.output_size)))
        return tuple(size if n is None else n for size, n in zip(x[2:], wanted, strict=True))

    def _resolved(self, kind: type[AvgPoolingPass], x: Shape) -> Op:
        """Plain pooling of this kind if the windows are equal and evenly spaced."""
        if sliding := self.sliding(x):
            return kind(*self.inputs, **sliding)
        return self.respelled(output_size=self.pooled(x))

    def sliding(self, x: Shape) -> dict[str, Any] | None:
        """The attributes of the average pooling that does the same, if there is one."""
        kernel, stride = [], []
        for spans in map(bins, x[2:], self.pooled(x)):
            length, step = spans[0][1], spans[1][0] if len(spans) > 1 else 1
            if not step or spans != [(i * step, i * step + length) for i in range(len(spans))]:
                return None
            kernel.append(length)
            stride.append(step)
        return {
            "kernel": tuple(kernel),
            "window": make_window(0, stride),
            "count_include_pad": True,
        }


def _along(axis: int, start: int, stop: int) -> Index:
    return (*[slice(None)] * axis, slice(start, stop))


class AdaptiveAvgPoolOp(AdaptivePoolingPass):
    """The means of as many windows as `output_size` asks for."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (x,) = input_shapes
        _require_pixels(x)
        return (*x[:2], *self.pooled(x))

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AdaptiveAvgPoolGradientOp, output_grad, self.inputs[0])]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if math.prod(shape[2:]) == 1 and self.inputs[0].dtype == self.dtype:
            return reduce_mean_op(self.inputs[0], range(2, len(shape)), keepdims=True)
        return self._resolved(AvgPool2dOp, input_shapes[0])

    def evaluate(self, out: Array, x: Array) -> None:
        x = x.astype(out.dtype, copy=False)
        for axis in range(2, out.ndim):
            spans = bins(x.shape[axis], out.shape[axis])
            means = [np.mean(x[_along(axis, *span)], axis, keepdims=True) for span in spans]
            x = np.concatenate(means, axis)
        out[...] = x


class AdaptiveAvgPoolGradientOp(AdaptivePoolingPass):
    """Spreads each window's gradient over the window. Inputs: dy, and x for its shape."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AdaptiveAvgPoolOp, output_grad), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self._resolved(AvgPool2dGradientOp, shape)

    def evaluate(self, out: Array, grad: Array) -> None:
        for axis in range(2, out.ndim):
            wider = np.zeros_like(out, shape=(*out.shape[: axis + 1], *grad.shape[axis + 1 :]))
            for i, (start, stop) in enumerate(bins(out.shape[axis], grad.shape[axis])):
                wider[_along(axis, start, stop)] += grad[_along(axis, i, i + 1)] / (stop - start)
            grad = wider
        out[...] = grad


def pool(
    kind: type[PoolingPass], x: Op, kernel: Shape, window: Window, ctx: Ctx = None, **more: Any
) -> Op:
    """A pooling node for a window that is already made."""
    kernel = per_axis(kernel, len(window.stride))
    if not isinstance(window.padding, str):
        spans = zip(window.padding, kernel, window.dilation, strict=True)
        if any(max(sides) > (size - 1) * gap for sides, size, gap in spans):
            raise bad_argument("padding", f"smaller than the kernel {kernel}", window.padding)
    if kind is MaxPool2dOp and is_integral(x) and isinstance(x, Op) and x.dtype.itemsize >= 4:
        return IntegerMaxPoolOp(x, window=window, kernel=kernel, ctx=ctx)
    return kind(x, window=window, kernel=kernel, ctx=ctx, **more)


def _window(
    kernel_size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> tuple[Shape, Window]:
    kernel = sizes("kernel_size", kernel_size)
    steps, rounds_up = kernel if stride is None else stride, flag("ceil_mode", ceil_mode)
    return kernel, make_window(padding, steps, dilation, rounds_up, axes=len(kernel))


def max_pool_op(
    x: Op,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    ctx: Ctx = None,
) -> Op:
    """The maximum of each window over 1 to 3 spatial axes. A window that holds NaN gives NaN.

    Args:
        x: (N, C, ...).
        kernel_size, stride, dilation: One integer, or one for each spatial axis. The stride
            defaults to the kernel's size.
        padding: As for `conv_op`, and smaller than the window. It never holds the maximum.
        ceil_mode: Keeps a last window that starts in the input but does not fit.

    Example:
        halved = ht.max_pool_op(x, 3, stride=2, padding=1)
    """
    return pool(MaxPool2dOp, x, *_window(kernel_size, stride, padding, dilation, ceil_mode), ctx)


def avg_pool_op(
    x: Op,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    ctx: Ctx = None,
) -> Op:
    """The mean of each window over 1 to 3 spatial axes.

    Args:
        x: (N, C, ...).
        kernel_size, stride, padding, ceil_mode: As for `max_pool_op`.
        count_include_pad: Whether the padding counts as zeros, or is left out of the mean.
    """
    kernel, window = _window(kernel_size, stride, padding, 1, ceil_mode)
    counted = flag("count_include_pad", count_include_pad)
    return pool(AvgPool2dOp, x, kernel, window, ctx, count_include_pad=counted)


def adaptive_avg_pool_op(x: Op, output_size: int | Sequence[int | None], ctx: Ctx = None) -> Op:
    """Average pooling to a given size, with PyTorch's windows.

    Args:
        x: (N, C, ...), with 1 to 3 spatial axes.
        output_size: One integer, or one for each spatial axis, where None keeps x's size.

    Example:
        features = ht.adaptive_avg_pool_op(images, 1)  # (N, C, 1, 1)
    """
    entries = list(output_size) if isinstance(output_size, list | tuple) else None
    wanted: tuple[int | None, ...]
    if entries is None:
        wanted = sizes("output_size", output_size)
    else:
        checked = sizes("output_size", [1 if n is None else n for n in entries])
        wanted = tuple(given and n for given, n in zip(entries, checked, strict=True))
    return AdaptiveAvgPoolOp(x, output_size=wanted, ctx=ctx)


def _window2d(height: int, width: int, padding: Padding, stride: Sizes) -> tuple[Shape, Window]:
    kernel = integer("kernel_H", height, 1), integer("kernel_W", width, 1)
    return kernel, make_window(padding, stride, axes=2)


def max_pool2d_op(
    node_A: Op, kernel_H: int, kernel_W: int, padding: Padding, stride: Sizes, ctx: Ctx = None
) -> Op:
    """Hetu's spelling of `max_pool_op`, for images (N, C, H, W)."""
    return pool(MaxPool2dOp, node_A, *_window2d(kernel_H, kernel_W, padding, stride), ctx)


def avg_pool2d_op(
    node_A: Op, kernel_H: int, kernel_W: int, padding: Padding, stride: Sizes, ctx: Ctx = None
) -> Op:
    """Hetu's spelling of `avg_pool_op`, for images (N, C, H, W). The padding counts as zeros."""
    kernel, window = _window2d(kernel_H, kernel_W, padding, stride)
    return pool(AvgPool2dOp, node_A, kernel, window, ctx, count_include_pad=True)
