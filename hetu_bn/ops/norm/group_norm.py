"""Group normalization."""

import functools
from collections.abc import Sequence

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, DType
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.kernels.ir import real_type
from hetu_bn.ops.base.arguments import integer, number
from hetu_bn.ops.base.basic import cast_op, oneslike_op
from hetu_bn.ops.base.constants import is_integral
from hetu_bn.ops.base.structure import BundleOp, SecondOutputOp, ThirdOutputOp
from hetu_bn.ops.base.views import ReshapeLikeOp
from hetu_bn.ops.math.reduction import SumToOp
from hetu_bn.ops.math.unary import rsqrt_op
from hetu_bn.ops.norm import blocks
from hetu_bn.ops.shape.reshaping import AlongAxisOp


class _GroupNormPass(Builtin):
    groups: int
    eps: float

    def moments(self) -> blocks.PlaneMomentsOp:
        """Both passes ask for them, and the planner computes them once."""
        return blocks.PlaneMomentsOp(self.inputs[0], blocks=blocks.Blocks(1, groups=self.groups))


class GroupNormOp(_GroupNormPass):
    """Inputs, by role: x and, optionally, scale and bias."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        x = input_shapes[0]
        if len(x) < 2:
            raise ShapeError(f"x must have shape (N, C, ...), got {x}")
        if x[1] % self.groups != 0:
            raise ShapeError(f"num_groups={self.groups} must divide the {x[1]} channels of {x}")
        for role, shape in self.by_role(input_shapes).items():
            if role != "x" and shape != x[1:2]:
                raise ShapeError(f"{role} must have shape {x[1:2]} for input {x}, got {shape}")
        return x

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        given = self.by_role(self.inputs)
        inputs = present(x=given["x"], dy=output_grad, scale=given.get("scale"))
        dx = GroupNormGradientOp(*inputs.values(), groups=self.groups, eps=self.eps)
        found = {"x": dx, "scale": SecondOutputOp(dx), "bias": ThirdOutputOp(dx)}
        return [found[role] for role in self.roles]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        given = self.by_role(self.inputs)
        x, scale, bias = given["x"], given.get("scale"), given.get("bias")
        return blocks.forward(self.moments(), x, scale, bias, self.eps)


class GroupNormGradientOp(_GroupNormPass):
    """Inputs: x, dy and, optionally, the scale. Outputs: the gradients of x, scale and bias."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return self.inputs[0].dtype, FLOAT64, FLOAT64

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        x = input_shapes[0]
        return x, x[1:2], x[1:2]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        x, dy, *scale = self.inputs
        return BundleOp(*blocks.backward(self.moments(), x, dy, next(iter(scale), None), self.eps))

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        grouping = blocks.Blocks(1, groups=self.groups)
        moments = functools.partial(blocks.differentiable_statistics, blocks=grouping)
        unit = blocks.unit_for(self.inputs[0], moments)

        def normalized(inputs: list[Op]) -> list[Op]:
            mean, var = moments(x := inputs[0] * unit)
            return [(x - mean) * rsqrt_op(var + self.eps * unit * unit)]

        def plain(inputs: list[Op]) -> list[Op | None]:
            x, dy, *scale = (cast_op(node, FLOAT64) for node in inputs)
            vector = SecondOutputOp(self)  # for its shape alone
            along = AlongAxisOp(scale[0] if scale else oneslike_op(vector), x, axis=1)
            sums = (SumToOp(terms, along) for terms in (dy * normalized([x])[0], dy))
            (dx,) = pull_back_through(normalized, [x], [dy * along], [True])
            return [dx, *(ReshapeLikeOp(each, vector) for each in sums)]

        return pull_back_through(plain, self.inputs, grads, wanted)


def group_normalization_op(
    x: Op,
    num_groups: int,
    scale: Op | None = None,
    bias: Op | None = None,
    eps: float = 1e-5,
    ctx: Ctx = None,
) -> Op:
    """Gives each group of channels of each sample mean 0 and variance 1, then scales and shifts.

    It keeps no running statistics, and is the same in training and in inference.

    Args:
        x: (N, C, ...), with any number of spatial axes.
        num_groups: A divisor of C. 1 normalizes whole samples; C is instance normalization.
        scale, bias: (C,) each, or None.
        eps: Added to the variance.

    >>> x = ht.Variable("x", [[1, 3, 10, 30]])
    >>> ht.Executor([ht.group_normalization_op(x, 2, eps=0)]).run()[0].asnumpy()
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """
    groups, eps = integer("num_groups", num_groups, 1), number("eps", eps, low=0)
    (x,) = as_nodes([x], "x")
    if is_integral(x):
        real = cast_op(x, real_type(x.dtype.name), ctx)
        return cast_op(group_normalization_op(real, groups, scale, bias, eps, ctx), FLOAT32, ctx)
    given = present(x=x, scale=scale, bias=bias)
    return GroupNormOp(*given.values(), roles=tuple(given), groups=groups, eps=eps, ctx=ctx)
