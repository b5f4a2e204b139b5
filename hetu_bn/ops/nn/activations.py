"""The activations of mobile and efficient networks. At a kink, each has PyTorch's gradient."""

import math
from collections.abc import Callable, Sequence

from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, is_one
from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, maximum, minimum, select
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.base.constants import is_integral
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.elementwise import ElementwiseOp, row
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.unary import clamp_op, exp_op, sigmoid_op, tanh_op

# Beyond this, exp(-|x|) is 0 in every type. Limiting x to it keeps infinity from meeting that 0.
_FAR = 1000.0
_SOFTPLUS_IS_X = 20  # from here on, as in PyTorch


def _gradient_row(
    op_type: str, chain: Callable[[Expr, Expr], Expr], curvature: Callable[[Op], Op] | None = None
) -> type[ElementwiseOp]:
    """An op from (x, grad) to grad * f'(x). `curvature` gives f''(x), unless that is 0."""

    def derivative(u: Op, _: Op, x: Op, g: Op) -> list[Op | None]:
        return [u * g * curvature(x) if curvature else None, kind(x, u)]

    kind = row(op_type, chain, derivative)
    return kind


def _near(x: Expr) -> Expr:
    return minimum(maximum(x, -_FAR), _FAR)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + ir.exp(-x))


def _silu_gradient(x: Expr, g: Expr) -> Expr:
    s = _sigmoid(x)
    return g * (s * (1 + _near(x) * (1 - s)))


def _silu_curvature(x: Op) -> Op:
    x = clamp_op(x, min=-_FAR, max=_FAR)
    s = sigmoid_op(x)
    return s * (1 - s) * (2 + x * (1 - 2 * s))


def _hardsigmoid(x: Expr) -> Expr:
    return minimum(maximum(x + 3, 0), 6) * (1 / 6)


def _hardswish_gradient(x: Expr, g: Expr) -> Expr:
    return select(x <= -3, 0, select(x >= 3, g, g * (x * (1 / 3) + 0.5)))


def _softplus(x: Expr) -> Expr:
    return select(x > _SOFTPLUS_IS_X, x, ir.log1p(ir.exp(x)))


def _softplus_curvature(x: Op) -> Op:
    return sigmoid_op(x) * sigmoid_op(-x) * (x < _SOFTPLUS_IS_X)


def _mish_terms(x: Expr) -> tuple[Expr, Expr]:
    """tanh(softplus(x)) and its slope, from one exponential. From 20 on they round to 1 and 0."""
    e = ir.exp(minimum(x, 20))
    n = e * (e + 2)
    share = 1 / (n + 2)
    return select(x > 20, 1, n / (n + 2)), select(x > 20, 0, (e * share) * ((e + 1) * share) * 4)


def _mish_gradient(x: Expr, g: Expr) -> Expr:
    gate, slope = _mish_terms(x)
    return g * (gate + _near(x) * slope)


def _mish_curvature(x: Op) -> Op:
    x = clamp_op(x, min=-_FAR, max=_FAR)
    s, t = sigmoid_op(x), tanh_op(softplus_op(x))
    return (1 - t * t) * s * (2 + x * (1 - s - 2 * t * s))


def _prelu_derivative(g: Op, y: Op, x: Op, slope: Op) -> list[Op]:
    positive = x > 0
    return [where_op(positive, g, g * slope), where_op(positive, zeroslike_op(g), g * x)]


# ReLU6's gradient reads the output, so the input need not be kept.
Relu6GradientOp = _gradient_row("Relu6GradientOp", lambda y, g: select((y > 0) & (y < 6), g, 0))
Relu6Op = row(
    "Relu6Op",
    lambda x: select(x <= 0, 0, select(x > 6, 6, x)),
    lambda g, y, x: Relu6GradientOp(y, g),
)
SiluGradientOp = _gradient_row("SiluGradientOp", _silu_gradient, _silu_curvature)
SiluOp = row(
    "SiluOp", lambda x: maximum(x, -_FAR) / (1 + ir.exp(-x)), lambda g, y, x: SiluGradientOp(x, g)
)
HardsigmoidGradientOp = _gradient_row(
    "HardsigmoidGradientOp", lambda x, g: select(abs(x) < 3, g * (1 / 6), 0)
)
HardsigmoidOp = row("HardsigmoidOp", _hardsigmoid, lambda g, y, x: HardsigmoidGradientOp(x, g))
HardswishGradientOp = _gradient_row(
    "HardswishGradientOp", _hardswish_gradient, lambda x: ((x > -3) & (x < 3)).astype(x.dtype) / 3
)
HardswishOp = row(
    "HardswishOp",
    lambda x: maximum(x, -3) * _hardsigmoid(x),
    lambda g, y, x: HardswishGradientOp(x, g),
    "HardSwish",
)
SoftplusGradientOp = _gradient_row(
    "SoftplusGradientOp",
    lambda x, g: select(x > _SOFTPLUS_IS_X, g, g * _sigmoid(x)),
    _softplus_curvature,
)
SoftplusOp = row("SoftplusOp", _softplus, lambda g, y, x: SoftplusGradientOp(x, g), "Softplus")
MishGradientOp = _gradient_row("MishGradientOp", _mish_gradient, _mish_curvature)
MishOp = row(
    "MishOp",
    lambda x: maximum(x, -_FAR) * _mish_terms(x)[0],
    lambda g, y, x: MishGradientOp(x, g),
    "Mish",
)
EluGradientOp = _gradient_row(
    "EluGradientOp",
    lambda x, g: select(x > 0, g, g * ir.exp(x)),
    lambda x: exp_op(clamp_op(x, max=0)) * (x < 0),
)
EluOp = row(
    "EluOp", lambda x: select(x > 0, x, ir.expm1(x)), lambda g, y, x: EluGradientOp(x, g), "Elu"
)
PreluOp = row("PreluOp", lambda x, slope: select(x > 0, x, x * slope), _prelu_derivative, "PRelu")


class SlopesOp(ReshapeOp):
    """PReLU's weight, shaped to broadcast along the channels of the second input."""

    shape_inputs = (1,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        weight, x = input_shapes
        count, channels = math.prod(weight), x[1] if len(x) > 1 else 1
        if len(weight) > 1 or (not is_one(count) and count != channels):
            raise ShapeError(f"weight must have shape (1,) or ({channels},) for {x}, got {weight}")
        return (count, *[1] * (len(x) - 2)) if x else ()


def relu6_op(node: Op, ctx: Ctx = None) -> Op:
    """min(max(x, 0), 6). The slope at 0 and at 6 is 0."""
    return clamp_op(node, min=0, max=6, ctx=ctx) if is_integral(node) else Relu6Op(node, ctx=ctx)


def silu_op(node: Op, ctx: Ctx = None) -> Op:
    """x * sigmoid(x), which is also called Swish."""
    return SiluOp(node, ctx=ctx)


def hardsigmoid_op(node: Op, ctx: Ctx = None) -> Op:
    """relu6(x + 3) / 6: a straight line from 0 at -3 to 1 at 3."""
    return HardsigmoidOp(node, ctx=ctx)


def hardswish_op(node: Op, ctx: Ctx = None) -> Op:
    """x * hardsigmoid(x)."""
    return HardswishOp(node, ctx=ctx)


def softplus_op(node: Op, ctx: Ctx = None) -> Op:
    """log(1 + exp(x)), a smooth ReLU. Above 20 it is x itself."""
    return SoftplusOp(node, ctx=ctx)


def mish_op(node: Op, ctx: Ctx = None) -> Op:
    """x * tanh(softplus(x))."""
    return MishOp(node, ctx=ctx)


def elu_op(node: Op, ctx: Ctx = None) -> Op:
    """x where it is positive, and exp(x) - 1 elsewhere."""
    return EluOp(node, ctx=ctx)


def prelu_op(node: Op, weight: Op, ctx: Ctx = None) -> Op:
    """A leaky ReLU whose slope is a node, so that it can be learned.

    Args:
        node: Of shape (N, C, ...).
        weight: Of shape (C,) for a slope per channel, or (1,) for one slope.

    >>> y = ht.prelu_op(ht.Variable("x", [[-4, -4]]), ht.Variable("slopes", [0.25, 0.5]))
    >>> ht.Executor([y]).run()[0].asnumpy()
    array([[-1., -2.]], dtype=float32)
    """
    return PreluOp(node, SlopesOp(weight, node, ctx=ctx), ctx=ctx)
