"""Max and average pooling."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType, floating
from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, require_rank
from hetu_bn.ops.arguments import bad_argument, integer, pair
from hetu_bn.ops.convolution import IntOrPair
from hetu_bn.ops.window import Pair, Window
from hetu_bn.placement import Ctx


class PoolingPass(Builtin):
    window: Window
    kernel: Pair

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(super().output_dtypes()[0]),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x = input_shapes[0]
        require_rank(x, 4, "the input (N, C, H, W)")
        if x[2] < 1 or x[3] < 1:
            raise ShapeError(f"the input must have a height and a width, got shape {x}")
        return (*x[:2], *self.window.output_size(x, self.kernel))

    def sibling(self, kind: type["PoolingPass"], *inputs: Op) -> Op:
        return kind(*inputs, window=self.window, kernel=self.kernel)

    def _indices(self, pooled: Shape) -> list[Any]:
        return [index for _, _, index in self.window.taps(self.kernel, pooled)]

    def _maxima(self, padded: Array, pooled: Shape) -> Array:
        first, *others = self._indices(pooled)
        best: Array = padded[first].copy()
        for index in others:
            np.maximum(best, padded[index], out=best)
        return best

    def _winners(self, x: Array, pooled: Shape) -> Iterator[tuple[Any, Array]]:
        """Each tap's index, and the windows whose first maximum lies there."""
        padded = self.window.padded(x, -math.inf)
        best = self._maxima(padded, pooled)
        undecided = np.ones_like(best, dtype=bool)
        for index in self._indices(pooled):
            wins = undecided & (padded[index] == best)
            undecided ^= wins
            yield index, wins


class MaxPool2dOp(PoolingPass):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(MaxPool2dGradientOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array) -> None:
        padded = self.window.padded(x.astype(out.dtype, copy=False), -math.inf)
        out[...] = self._maxima(padded, out.shape)


class MaxPool2dGradientOp(PoolingPass):
    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, self.sibling(MaxPool2dGatherOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array, grad: Array) -> None:
        whole, inside = self.window.blank(out)
        for index, wins in self._winners(x, grad.shape):
            whole[index] += np.where(wins, grad, 0)
        out[...] = inside


class MaxPool2dGatherOp(PoolingPass):
    """The second input at the places where the first has its maxima."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, self.sibling(MaxPool2dGradientOp, self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array, values: Array) -> None:
        padded = self.window.padded(values)
        out[...] = sum(np.where(wins, padded[at], 0) for at, wins in self._winners(x, out.shape))


class AvgPool2dOp(PoolingPass):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AvgPool2dGradientOp, output_grad, self.inputs[0])]

    def evaluate(self, out: Array, x: Array) -> None:
        padded = self.window.padded(x.astype(out.dtype, copy=False))
        out[...] = sum(padded[index] for index in self._indices(out.shape)) / math.prod(self.kernel)


class AvgPool2dGradientOp(PoolingPass):
    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self.sibling(AvgPool2dOp, output_grad), None]

    def evaluate(self, out: Array, grad: Array) -> None:
        whole, inside = self.window.blank(out)
        for index in self._indices(grad.shape):
            whole[index] += grad
        np.divide(inside, math.prod(self.kernel), out=out)


def _pool(
    kind: type[PoolingPass], x: Op, size: Pair, padding: IntOrPair, stride: IntOrPair, ctx: Ctx
) -> Op:
    kernel = integer("kernel_H", size[0], 1), integer("kernel_W", size[1], 1)
    window = Window(pair("padding", padding, 0), pair("stride", stride, 1))
    if window.padding[0] >= kernel[0] or window.padding[1] >= kernel[1]:
        raise bad_argument("padding", f"smaller than the kernel {kernel}", padding)
    return kind(x, window=window, kernel=kernel, ctx=ctx)


def max_pool2d_op(
    node_A: Op, kernel_H: int, kernel_W: int, padding: IntOrPair, stride: IntOrPair, ctx: Ctx = None
) -> Op:
    return _pool(MaxPool2dOp, node_A, (kernel_H, kernel_W), padding, stride, ctx)


def avg_pool2d_op(
    node_A: Op, kernel_H: int, kernel_W: int, padding: IntOrPair, stride: IntOrPair, ctx: Ctx = None
) -> Op:
    return _pool(AvgPool2dOp, node_A, (kernel_H, kernel_W), padding, stride, ctx)
