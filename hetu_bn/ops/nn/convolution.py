"""Convolution in 1 to 3 spatial axes. Its three passes are each other's gradients, to any order.

The classes with `2d` in their names serve every rank: a class's name is its public `op_type`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hetu_bn.core.dtypes import Array, DType, floating
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, require_rank
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.graph.node import Op
from hetu_bn.kernels.convolution import Convolution, Direction, forward_roles
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.ops.math.reduction import broadcastto_op, reduce_sum_op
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
from hetu_bn.ops.shape.reshaping import AlongAxisOp


class ConvolutionPass(Builtin):
    """The base of the convolutions and their gradients, in 1 to 3 spatial axes."""

    direction: ClassVar[Direction]
    window: Window
    groups: int

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(super().output_dtypes()[0]),)

    def problem(self, first: Shape, second: Shape, out: Shape) -> Convolution:
        """The pass as back ends get it, from the shapes of its first two inputs and its output."""
        x, weight, y = forward_roles(self.direction, first, second, out)
        axes = tuple(self.window.resolve(x, weight[2:]))
        return Convolution(self.direction, x[0], x[1], y[1], self.groups, axes)

    def flops(self, input_shapes: Sequence[Shape], shape: Shape) -> int:
        return self.problem(input_shapes[0], input_shapes[1], shape).flops

    def sibling(self, kind: type["ConvolutionPass"], *inputs: Op) -> Op:
        """A node of another kind, with the same window and groups."""
        return kind(*inputs, window=self.window, groups=self.groups)

    def _spelled_out(self, image: Shape, weight: Shape) -> Op:
        """So that a back end's rule sees one spelling of each setting."""
        return self.respelled(window=self.window.spelled_out(image, weight[2:]))

    def _matrices(self, image: Array) -> Array:
        """(batch, group, channel in the group, position)."""
        n, c, *spatial = image.shape
        image = image.astype(floating(image.dtype), copy=False)  # integers would wrap around
        return image.reshape(n, self.groups, c // self.groups, math.prod(spatial))

    def _tap(self, weight: Array, index: Index) -> Array:
        """(group, filter in the group, channel in the group)."""
        filters, channels = weight.shape[:2]
        tap = np.ascontiguousarray(weight[index], like=weight)
        return tap.reshape(self.groups, filters // self.groups, channels)

    def _scatter(self, out: Array, y: Array, weight: Array) -> None:
        """Each element of y, times the filter, is added to its window of `out`."""
        out[...] = 0
        for tap, outputs, pixels in taps(self.window.resolve(out.shape, weight.shape[2:])):
            part = self._tap(weight, tap).swapaxes(1, 2) @ self._matrices(y[outputs])
            out[pixels] += part.reshape(out[pixels].shape)


class ConvolutionLayer(ConvolutionPass):
    """A convolution as a layer, forward or transposed. Roles: x, weight, and bias if any."""

    roles = ("x", "weight")
    takes_epilogue = True

    def filter_outputs(self) -> tuple[int, int]:
        """The filter's axis of output channels, and the number of groups that share that axis.

        With several, the filter's first axis runs through the groups.
        """
        raise NotImplementedError

    def _output_shape(self, x: Shape, weight: Shape) -> Shape:
        raise NotImplementedError

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x, weight, *bias = input_shapes
        if len(x) == len(weight) == 3 and len(self.window.stride) > 1:
            raise ShapeError(
                f"the input {x} has one spatial axis, but the window has "
                f"{len(self.window.stride)}; uneven padding of one axis is [(low, high)]"
            )
        spatial_axes(x, len(self.window.stride))
        require_rank(weight, len(x), f"for an input of shape {x}, the filter")
        if weight[0] % self.groups != 0:
            raise ShapeError(f"{self.groups} groups must divide axis 0 of the filter {weight}")
        shape = self._output_shape(x, weight)
        if bias and bias[0] != shape[1:2]:
            raise ShapeError(f"bias must have shape {shape[1:2]}, got {bias[0]}")
        return shape

    def _require_channels(self, x: Shape, weight: Shape, channels: int) -> None:
        if x[1] != channels:
            grouped = f" in {self.groups} groups" if self.groups > 1 else ""
            raise ShapeError(
                f"a filter of shape {weight}{grouped} expects {channels} "
                f"input channels, got shape {x}"
            )

    def _bias_gradient(self, output_grad: Op) -> list[Op]:
        return [ChannelSumOp(output_grad) for _ in self.inputs[2:]]


class ChannelSumOp(Builtin):
    """The sum over every axis but the channels', of an input whose rank only a feed may tell."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0][1:2]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        (x,) = self.inputs
        return [broadcastto_op(AlongAxisOp(output_grad, x, axis=1), x)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return reduce_sum_op(self.inputs[0], [0, *range(2, len(input_shapes[0]))])


def _along_channels(bias: Array, rank: int) -> Array:
    return bias.reshape(-1, *[1] * (rank - 2))


class Conv2dOp(ConvolutionLayer):
    """The forward convolution."""

    direction = "forward"

    def filter_outputs(self) -> tuple[int, int]:
        return 0, 1

    def _output_shape(self, x: Shape, weight: Shape) -> Shape:
        self._require_channels(x, weight, weight[1] * self.groups)
        return (x[0], weight[0], *(axis.output for axis in self.window.resolve(x, weight[2:])))

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, weight, *_ = self.inputs
        # The filter's comes first: the data's gradient is then still in cache for its reader.
        grad_weight = self.sibling(Conv2dGradientOfFilterOp, x, output_grad, weight)
        grad_bias = self._bias_gradient(output_grad)
        grad_x = self.sibling(Conv2dGradientOfDataOp, output_grad, weight, x)
        return [grad_x, grad_weight, *grad_bias]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self._spelled_out(*input_shapes[:2])

    def evaluate(self, out: Array, *inputs: Array) -> None:
        given = self.by_role(inputs)
        x, weight = given["x"], given["weight"]
        total = np.zeros_like(out, order="C")
        for tap, outputs, pixels in taps(self.window.resolve(x.shape, weight.shape[2:])):
            part = self._tap(weight, tap) @ self._matrices(x[pixels])
            total[outputs] += part.reshape(total[outputs].shape)
        if "bias" in given:
            total += _along_channels(given["bias"], out.ndim)
        out[...] = total


class ConvTransposeOp(ConvolutionLayer):
    """The window slides over the output, and a forward convolution of that has x's shape."""

    direction = "data"
    output_padding: Shape  # less than the stride; a negative high padding holds any more

    def filter_outputs(self) -> tuple[int, int]:
        return 1, self.groups

    def _output_shape(self, x: Shape, weight: Shape) -> Shape:
        self._require_channels(x, weight, weight[0])
        window, spatial = self.window, []
        for index, (size, kernel) in enumerate(zip(x[2:], weight[2:], strict=True)):
            entry = index % len(window.stride)
            if isinstance(window.padding, str):
                spatial.append(size * window.stride[entry])
            else:
                span = (size - 1) * window.stride[entry] + (kernel - 1) * window.dilation[entry] + 1
                spatial.append(span - sum(window.padding[entry]) + self.output_padding[entry])
        if any(size < 1 for size in (*x[2:], *weight[2:], *spatial)):
            raise ShapeError(
                f"the input {x}, the filter {weight} and padding {window.padding} leave no output"
            )
        return (x[0], weight[1] * self.groups, *spatial)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, weight, *_ = self.inputs
        grad_weight = self.sibling(Conv2dGradientOfFilterOp, output_grad, x, weight)
        grad_bias = self._bias_gradient(output_grad)
        return [self.sibling(Conv2dOp, output_grad, weight), grad_weight, *grad_bias]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        kernel = input_shapes[1][2:]
        window, axes = self.window.spelled_out(shape, kernel), self.window.resolve(shape, kernel)
        if window == self.window:
            return self
        extra = tuple((a.low + a.size + a.high - a.reach) % a.stride for a in axes)
        return self.variant(window=window, output_padding=extra)

    def evaluate(self, out: Array, x: Array, weight: Array, bias: Array | None = None) -> None:
        self._scatter(out, x, weight)
        if bias is not None:
            out += _along_channels(bias, out.ndim)


class _ConvolutionGradient(ConvolutionPass):
    shape_inputs = (2,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[2]


class Conv2dGradientOfDataOp(_ConvolutionGradient):
    """The gradient of a convolution's input. Inputs: dy, the filter, and x for its shape."""

    direction = "data"

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        grad, weight, _ = self.inputs
        grad_weight = self.sibling(Conv2dGradientOfFilterOp, output_grad, grad, weight)
        return [self.sibling(Conv2dOp, output_grad, weight), grad_weight, None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self._spelled_out(shape, input_shapes[1])

    def evaluate(self, out: Array, grad: Array, weight: Array) -> None:
        self._scatter(out, grad, weight)


class Conv2dGradientOfFilterOp(_ConvolutionGradient):
    """The gradient of a convolution's filter. Inputs: x, dy, and the filter for its shape."""

    direction = "filter"

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, grad, _ = self.inputs
        grad_x = self.sibling(Conv2dGradientOfDataOp, grad, output_grad, x)
        return [grad_x, self.sibling(Conv2dOp, x, output_grad), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self._spelled_out(input_shapes[0], shape)

    def evaluate(self, out: Array, x: Array, grad: Array) -> None:
        out[...] = 0  # a tap may meet nothing but padding
        for tap, outputs, pixels in taps(self.window.resolve(x.shape, out.shape[2:])):
            per_sample = self._matrices(grad[outputs]) @ self._matrices(x[pixels]).swapaxes(2, 3)
            out[tap] = per_sample.sum(axis=0).reshape(out.shape[:2])


def convolve(
    x: Op, weight: Op, bias: Op | None, window: Window, groups: int, ctx: Ctx = None
) -> Op:
    """`conv_op` for a window that is already made."""
    given = {"x": x, "weight": weight, **present(bias=bias)}
    groups = integer("groups", groups, 1)
    return Conv2dOp(*given.values(), roles=tuple(given), window=window, groups=groups, ctx=ctx)


def conv_op(
    x: Op,
    weight: Op,
    bias: Op | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    ctx: Ctx = None,
) -> Op:
    """Convolution over 1 to 3 spatial axes, as PyTorch's `conv1d`, `conv2d` and `conv3d`.

    Args:
        x: (N, in, ...).
        weight: (out, in / groups, ...), of x's rank.
        bias: (out,).
        stride, dilation: One integer, or one for each spatial axis.
        padding: Zeros around x. One integer; an integer or a `(low, high)` pair for each axis;
            "valid" for none; or "same" for ceil(size / stride) outputs, at any stride.
        groups: Splits the channels into this many separate convolutions.

    Example:
        causal = ht.conv_op(x, weight, padding=[(2, 0)])  # x (N, 8, L), weight (16, 8, 3)
    """
    return convolve(x, weight, bias, make_window(padding, stride, dilation), groups, ctx)


def conv_transpose_op(
    x: Op,
    weight: Op,
    bias: Op | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    ctx: Ctx = None,
) -> Op:
    """Transposed convolution over 1 to 3 spatial axes: the gradient of `conv_op` by its input.

    An axis grows to (size - 1) * stride + (kernel - 1) * dilation + 1, less the padding of both
    sides, plus `output_padding`. With `padding="same"` it grows to size * stride.

    Args:
        x: (N, in, ...).
        weight: (in, out / groups, ...), of x's rank.
        bias: (out,).
        stride, padding, dilation, groups: As for `conv_op`.
        output_padding: Added at the high end; less than the stride or the dilation.

    Example:
        doubled = ht.conv_transpose_op(x, weight, stride=2, padding=1)  # weight (in, out, 4, 4)
    """
    extra = sizes("output_padding", output_padding, 0)
    window = make_window(padding, stride, dilation, axes=len(extra))
    extra = per_axis(extra, len(window.stride))
    limits = map(max, window.stride, window.dilation)
    if any(n >= limit for n, limit in zip(extra, limits, strict=True)):
        raise bad_argument("output_padding", "less than the stride or dilation", output_padding)
    if isinstance(window.padding, str):
        if any(extra):
            raise bad_argument("output_padding", '0 with padding="same"', output_padding)
    else:
        kept = tuple(min(n, step - 1) for n, step in zip(extra, window.stride, strict=True))
        sides = zip(window.padding, extra, kept, strict=True)
        pairs = tuple((low, high - (n - k)) for (low, high), n, k in sides)
        window, extra = dataclasses.replace(window, padding=pairs), kept
    given = {"x": x, "weight": weight, **present(bias=bias)}
    return ConvTransposeOp(
        *given.values(),
        roles=tuple(given),
        window=window,
        output_padding=extra,
        groups=integer("groups", groups, 1),
        ctx=ctx,
    )


def conv2d_op(
    node_A: Op,
    node_B: Op,
    padding: Padding = 0,
    stride: Sizes = 1,
    ctx: Ctx = None,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Op:
    """Hetu's spelling of `conv_op`, for images (N, in, H, W) and a filter (out, in, kH, kW)."""
    window = make_window(padding, stride, dilation, axes=2)
    return convolve(node_A, node_B, None, window, groups, ctx)


def conv2d_add_bias_op(
    node_A: Op,
    node_B: Op,
    bias: Op,
    padding: Padding = 0,
    stride: Sizes = 1,
    ctx: Ctx = None,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Op:
    """`conv2d_op`, plus a bias of shape (out,)."""
    if bias is None:
        raise bad_argument("bias", "a node", bias, wrong_type=True)
    window = make_window(padding, stride, dilation, axes=2)
    return convolve(node_A, node_B, bias, window, groups, ctx)
