"""2-D convolution. Its three passes are each other's gradients, to any order."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.dtypes import Array, DType, floating
from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, require_rank
from hetu_bn.ops.arguments import integer, pair
from hetu_bn.ops.reduction import reduce_sum_op
from hetu_bn.ops.unary import leaky
from hetu_bn.ops.window import Window
from hetu_bn.placement import Ctx

IntOrPair = int | Sequence[int]


class ConvolutionPass(Builtin):
    window: Window
    groups: int

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(super().output_dtypes()[0]),)

    def sibling(self, kind: type["ConvolutionPass"], *inputs: Op) -> Op:
        return kind(*inputs, window=self.window, groups=self.groups)

    def _matrices(self, image: Array) -> Array:
        """(batch, group, channel in the group, position)."""
        n, c, h, w = image.shape
        return image.reshape(n, self.groups, c // self.groups, h * w)

    def _tap(self, weight: Array, i: int, j: int) -> Array:
        """(group, filter in the group, channel in the group)."""
        filters, channels = weight.shape[:2]
        tap = np.ascontiguousarray(weight[:, :, i, j], like=weight)
        return tap.reshape(self.groups, filters // self.groups, channels)


class Conv2dOp(ConvolutionPass):
    """Roles: x, weight, and bias if any. Fusion may add a residual and a ReLU of some `slope`."""

    roles = ("x", "weight")
    slope: float | None = None

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x, weight, *bias = input_shapes
        require_rank(x, 4, "the input (N, C, H, W)")
        require_rank(weight, 4, "the filter (out, in, kH, kW)")
        if x[1] != weight[1] * self.groups or weight[0] % self.groups != 0:
            grouped = f" in {self.groups} groups" if self.groups > 1 else ""
            raise ShapeError(
                f"a filter of shape {weight}{grouped} expects {weight[1] * self.groups} "
                f"input channels, got shape {x}"
            )
        if bias and bias[0] != weight[:1]:
            raise ShapeError(f"bias must have shape {weight[:1]}, got {bias[0]}")
        return (x[0], weight[0], *self.window.output_size(x, weight[2:]))

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, weight, *bias = self.inputs
        # The filter's comes first: the data's gradient is then still in cache for its reader.
        grad_weight = self.sibling(Conv2dGradientOfFilterOp, x, output_grad, weight)
        grad_bias = [reduce_sum_op(output_grad, [0, 2, 3]) for _ in bias]
        return [
            self.sibling(Conv2dGradientOfDataOp, output_grad, weight, x),
            grad_weight,
            *grad_bias,
        ]

    def evaluate(self, out: Array, *inputs: Array) -> None:
        given = self.by_role(inputs)
        x, weight = self.window.padded(given["x"]), given["weight"]
        total = self._matrices(np.zeros_like(out, order="C"))
        for i, j, index in self.window.taps(weight.shape[2:], out.shape):
            total += self._tap(weight, i, j) @ self._matrices(x[index])
        total = total.reshape(out.shape)
        if "bias" in given:
            total += given["bias"].reshape(-1, 1, 1)
        if "residual" in given:
            total += given["residual"]
        out[...] = total if self.slope is None else leaky(total, self.slope)


class _ConvolutionGradient(ConvolutionPass):
    shape_inputs = (2,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[2]


class Conv2dGradientOfDataOp(_ConvolutionGradient):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        grad, weight, _ = self.inputs
        grad_weight = self.sibling(Conv2dGradientOfFilterOp, output_grad, grad, weight)
        return [self.sibling(Conv2dOp, output_grad, weight), grad_weight, None]

    def evaluate(self, out: Array, grad: Array, weight: Array) -> None:
        whole, inside = self.window.blank(out)
        matrices = self._matrices(grad)
        for i, j, index in self.window.taps(weight.shape[2:], grad.shape):
            part = self._tap(weight, i, j).swapaxes(1, 2) @ matrices
            whole[index] += part.reshape(*out.shape[:2], *grad.shape[2:])
        out[...] = inside


class Conv2dGradientOfFilterOp(_ConvolutionGradient):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, grad, _ = self.inputs
        grad_x = self.sibling(Conv2dGradientOfDataOp, grad, output_grad, x)
        return [grad_x, self.sibling(Conv2dOp, x, output_grad), None]

    def evaluate(self, out: Array, x: Array, grad: Array) -> None:
        x, matrices = self.window.padded(x), self._matrices(grad)
        for i, j, index in self.window.taps(out.shape[2:], grad.shape):
            per_sample = matrices @ self._matrices(x[index]).swapaxes(2, 3)
            out[:, :, i, j] = per_sample.sum(axis=0).reshape(out.shape[:2])


def _convolve(
    inputs: Sequence[Op],
    padding: IntOrPair,
    stride: IntOrPair,
    dilation: IntOrPair,
    groups: int,
    ctx: Ctx,
) -> Op:
    window = Window(
        pair("padding", padding, 0), pair("stride", stride, 1), pair("dilation", dilation, 1)
    )
    roles = ("x", "weight", "bias")[: len(inputs)]
    return Conv2dOp(
        *inputs, roles=roles, window=window, groups=integer("groups", groups, 1), ctx=ctx
    )


def conv2d_op(
    node_A: Op,
    node_B: Op,
    padding: IntOrPair = 0,
    stride: IntOrPair = 1,
    ctx: Ctx = None,
    *,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> Op:
    return _convolve([node_A, node_B], padding, stride, dilation, groups, ctx)


def conv2d_add_bias_op(
    node_A: Op,
    node_B: Op,
    bias: Op,
    padding: IntOrPair = 0,
    stride: IntOrPair = 1,
    ctx: Ctx = None,
    *,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> Op:
    return _convolve([node_A, node_B, bias], padding, stride, dilation, groups, ctx)
