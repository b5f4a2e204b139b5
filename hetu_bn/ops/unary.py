"""Activations and other functions of one value."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hetu_bn.dtypes import Array, DType, floating
from hetu_bn.graph.node import Op
from hetu_bn.ops.arguments import number
from hetu_bn.ops.arithmetic import where_op
from hetu_bn.ops.basic import SameShapeOp, zeroslike_op
from hetu_bn.placement import Ctx


class UnaryOp(SameShapeOp):
    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def derivative(self, x: Op) -> Op | None:
        """None for a step function."""
        return None

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        derivative = self.derivative(self.inputs[0])
        return [None if derivative is None else output_grad * derivative]


def leaky(x: Array, slope: float) -> Array:
    return np.where(x > 0, x, x * slope) if slope else np.maximum(x, 0)


def gated(grad: Array, y: Array, slope: float) -> Array:
    return np.where(y > 0, grad, grad * slope if slope else 0)


class ReluOp(UnaryOp):
    slope: float = 0.0

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        # The output has the input's sign, and reading it lets the input be fused away.
        signed = self if self.slope >= 0 else self.inputs[0]
        return [ReluGradientOp(signed, output_grad, slope=self.slope)]

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = leaky(x, self.slope)


class LeakyReluOp(ReluOp):
    pass


class ReluGradientOp(SameShapeOp):
    slope: float

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, ReluGradientOp(self.inputs[0], output_grad, slope=self.slope)]

    def evaluate(self, out: Array, y: Array, grad: Array) -> None:
        out[...] = gated(grad, y, self.slope)


class SigmoidOp(UnaryOp):
    def derivative(self, x: Op) -> Op:
        return self * (1 - self)

    def evaluate(self, out: Array, x: Array) -> None:
        np.divide(1, 1 + np.exp(-x.astype(out.dtype, copy=False)), out=out)


class TanhOp(UnaryOp):
    def derivative(self, x: Op) -> Op:
        return 1 - self * self

    def evaluate(self, out: Array, x: Array) -> None:
        np.tanh(x, out=out, dtype=out.dtype)


_erfc = np.vectorize(math.erfc, otypes=[np.float64])  # NumPy has no error function


def _normal_density(x: Op) -> Op:
    return exp_op(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


class GeluOp(UnaryOp):
    erfc: Callable[[Array], Array] = _erfc  # a back end may bring its own

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [GeluGradientOp(self.inputs[0], output_grad)]

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x * 0.5 * self.erfc(x * -math.sqrt(0.5))


class GeluGradientOp(SameShapeOp):
    erfc: Callable[[Array], Array] = _erfc

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        x, grad = self.inputs
        curvature = (2 - x * x) * _normal_density(x)
        return [output_grad * grad * curvature, GeluGradientOp(x, output_grad)]

    def evaluate(self, out: Array, x: Array, grad: Array) -> None:
        density = np.exp(x * x * -0.5) / math.sqrt(2 * math.pi)
        out[...] = grad * (0.5 * self.erfc(x * -math.sqrt(0.5)) + x * density)


class ExpOp(UnaryOp):
    def derivative(self, x: Op) -> Op:
        return self

    def evaluate(self, out: Array, x: Array) -> None:
        np.exp(x, out=out, dtype=out.dtype)


class LogOp(UnaryOp):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad / self.inputs[0]]

    def evaluate(self, out: Array, x: Array) -> None:
        np.log(x, out=out, dtype=out.dtype)


class SqrtOp(UnaryOp):
    def derivative(self, x: Op) -> Op:
        return 0.5 / self

    def evaluate(self, out: Array, x: Array) -> None:
        np.sqrt(x, out=out, dtype=out.dtype)


class PowerOp(UnaryOp):
    p: float

    def derivative(self, x: Op) -> Op | None:
        return power_op(x, self.p - 1) * self.p if self.p else None

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x.astype(out.dtype, copy=False) ** self.p


class SignOp(UnaryOp):
    def evaluate(self, out: Array, x: Array) -> None:
        np.sign(x, out=out, dtype=out.dtype)


class AbsOp(UnaryOp):
    def derivative(self, x: Op) -> Op:
        return SignOp(x)

    def evaluate(self, out: Array, x: Array) -> None:
        np.abs(x, out=out, dtype=out.dtype)


class WithinOp(UnaryOp):
    """1 from `low` to `high`, ends included, and 0 elsewhere."""

    low: float
    high: float

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = (x >= self.low) & (x <= self.high)


class ClampOp(UnaryOp):
    low: float
    high: float

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        inside = WithinOp(self.inputs[0], low=self.low, high=self.high)
        return [where_op(inside, output_grad, zeroslike_op(output_grad))]

    def evaluate(self, out: Array, x: Array) -> None:
        np.minimum(np.maximum(x, self.low), self.high, out=out)


def relu_op(node: Op, ctx: Ctx = None) -> Op:
    return ReluOp(node, ctx=ctx)


def leaky_relu_op(node: Op, alpha: float, ctx: Ctx = None) -> Op:
    return LeakyReluOp(node, slope=number("alpha", alpha), ctx=ctx)


def sigmoid_op(node: Op, ctx: Ctx = None) -> Op:
    return SigmoidOp(node, ctx=ctx)


def tanh_op(node: Op, ctx: Ctx = None) -> Op:
    return TanhOp(node, ctx=ctx)


def gelu_op(node: Op, ctx: Ctx = None) -> Op:
    return GeluOp(node, ctx=ctx)


def exp_op(node: Op, ctx: Ctx = None) -> Op:
    return ExpOp(node, ctx=ctx)


def log_op(input: Op, eps: float = 1e-7, ctx: Ctx = None) -> Op:
    """log(max(input, eps))."""
    return LogOp(clamp_op(input, min=number("eps", eps, low=0), ctx=ctx), ctx=ctx)


def sqrt_op(node: Op, ctx: Ctx = None) -> Op:
    return SqrtOp(node, ctx=ctx)


def rsqrt_op(node: Op, ctx: Ctx = None) -> Op:
    return PowerOp(node, p=-0.5, ctx=ctx)


def power_op(node: Op, p: float, ctx: Ctx = None) -> Op:
    return PowerOp(node, p=number("p", p), ctx=ctx)


def abs_op(node: Op, ctx: Ctx = None) -> Op:
    return AbsOp(node, ctx=ctx)


def clamp_op(
    node_A: Op, *, min: float | None = None, max: float | None = None, ctx: Ctx = None
) -> Op:
    low = -math.inf if min is None else number("min", min)
    high = math.inf if max is None else number("max", max, low=low)
    return ClampOp(node_A, low=low, high=high, ctx=ctx)
