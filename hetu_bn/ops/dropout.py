"""Dropout. Its random state is a variable, so a run that fails draws nothing."""

from collections.abc import Sequence

import numpy as np

from hetu_bn.dtypes import FLOATS, Array, DType, floating
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import VariableOp, key_sampler
from hetu_bn.ops.arguments import bad_argument, number
from hetu_bn.ops.basic import SameShapeOp, cast_op
from hetu_bn.placement import Ctx


class AdvanceKeyOp(SameShapeOp):
    writes = (0,)

    def evaluate(self, out: Array, key: Array) -> None:
        np.add(key, 1, out=out)


class DropoutMaskOp(SameShapeOp):
    """0 or 1/keep_prob in the shape of the first input, drawn from the key that is the second."""

    shape_inputs = (0,)
    keep_prob: float

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def updates(self) -> Builtin:
        return AdvanceKeyOp(self.inputs[1])

    def evaluate(self, out: Array, key: Array) -> None:
        draws = np.random.default_rng(int(key[0])).random(out.shape, dtype=np.float32)
        np.multiply(draws < self.keep_prob, 1 / self.keep_prob, out=out, dtype=out.dtype)


class DropoutOp(SameShapeOp):
    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [DropoutGradientOp(output_grad, self.inputs[1]), None]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        x, mask = self.inputs
        return x * mask if training else x


class DropoutGradientOp(DropoutOp):
    implies_training = True


def dropout_op(node_in: Op, keep_prob: float, ctx: Ctx = None) -> Op:
    if not number("keep_prob", keep_prob, 0, 1):
        raise bad_argument("keep_prob", "above 0", keep_prob)
    if isinstance(node_in, Op) and node_in.dtypes and node_in.dtype not in FLOATS:
        node_in = cast_op(node_in, floating(node_in.dtype), ctx)
    key = VariableOp(
        ctx=ctx,
        name="dropout_key",
        kind="random",
        element_type=np.dtype(np.int64),
        declared_shape=(1,),
        sample=key_sampler,
    )
    mask = DropoutMaskOp(node_in, key, keep_prob=float(keep_prob), ctx=ctx)
    return DropoutOp(node_in, mask, ctx=ctx)
