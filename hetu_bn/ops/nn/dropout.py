"""Dropout. Its random state is a variable, so a run that fails draws nothing."""

from collections.abc import Sequence

from hetu_bn.core.dtypes import FLOATS, DType, floating
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, axis_indices
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels import sampling
from hetu_bn.kernels.ir import Expr, arithmetic_type
from hetu_bn.ops.base.arguments import bad_argument, integers, number
from hetu_bn.ops.base.basic import cast_op
from hetu_bn.ops.base.described import per_channel
from hetu_bn.ops.base.structure import SameShapeOp
from hetu_bn.ops.state.sampling import RandomValuesOp, drawn, random_key


class DropoutDrawOp(Builtin):
    """A mask in the shape of the first input, drawn from the key that is the second.

    The mask has size 1 on the `shared_axes`.
    """

    shape_inputs = (0,)
    keep_prob: float
    shared_axes: tuple[int, ...]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return per_channel(input_shapes[0], axis_indices(self.shared_axes, len(input_shapes[0])))

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        key = self.inputs[1]
        return drawn(DropoutMaskOp, key, shape, element_type=self.dtype, keep_prob=self.keep_prob)


class DropoutMaskOp(RandomValuesOp):
    """0 or 1/keep_prob. It follows from the key alone, so the backward pass draws it again."""

    keep_prob: float

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        key, start, offset = inputs
        bits = sampling.random_bits(key, start + offset)
        return [sampling.dropout_mask(bits, self.keep_prob, arithmetic_type(dtype))]


class DropoutOp(SameShapeOp):
    """The first input times the mask in training, and the first input itself in inference."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [DropoutGradientOp(output_grad, self.inputs[1]), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        x, mask = self.inputs
        return x * mask if training else x


class DropoutGradientOp(DropoutOp):
    """The same mask, applied to the gradient."""

    implies_training = True


def dropout_op(
    node_in: Op,
    keep_prob: float,
    ctx: Ctx = None,
    *,
    shared_axes: int | Sequence[int] = (),
    recompute: bool = True,
    inplace: bool = False,
) -> Op:
    """In training, sets random elements to 0 and divides the others by `keep_prob`.

    Each run draws a new mask from the executor's seed, the same on every device. In inference this
    is the identity.

    Args:
        keep_prob: The share that is kept, above 0. PyTorch's `p` is 1 minus this.
        shared_axes: Along these axes, all elements are kept or dropped together. For images
            (N, C, H, W), `(2, 3)` drops whole channels, and `(1, 2, 3)` whole samples.
        recompute, inplace: Hetu's hints about memory. They change nothing.
    """
    if not number("keep_prob", keep_prob, 0, 1):
        raise bad_argument("keep_prob", "above 0", keep_prob)
    if isinstance(node_in, Op) and node_in.dtypes and node_in.dtype not in FLOATS:
        node_in = cast_op(node_in, floating(node_in.dtype), ctx)
    key, shared = random_key("dropout_key", ctx), integers("shared_axes", shared_axes)
    mask = DropoutDrawOp(node_in, key, keep_prob=float(keep_prob), shared_axes=shared, ctx=ctx)
    return DropoutOp(node_in, mask, ctx=ctx)
