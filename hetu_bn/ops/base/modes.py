"""What an imported module needs to branch on the run's mode, to keep state and to steer gradients.

None of these costs a kernel: each stands for one of its inputs once the mode is known.
"""

from collections.abc import Sequence

from hetu_bn.core.dtypes import DType
from hetu_bn.core.errors import UnsupportedError
from hetu_bn.core.shapes import FREE, Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import ModeSwitchOp, cast_op, zeroslike_op
from hetu_bn.ops.base.structure import IdentityOp


def _only(training: bool, grad: Op, node: Op) -> Op:
    """The gradient in one mode, and in the other zeros of the node's shape."""
    zeros = zeroslike_op(node)
    return BranchOp(grad, zeros) if training else BranchOp(zeros, grad)


class BranchOp(ModeSwitchOp):
    """The first input in training and the second in inference. Their shapes may differ."""

    training = None

    def static_input_shapes(self) -> list[Shape] | None:
        shapes = super().static_input_shapes()
        return shapes if shapes and len(shapes[0]) == len(shapes[1]) else None

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        pairs = zip(*input_shapes, strict=False)
        return tuple(a if b is not FREE and a == b else FREE for a, b in pairs)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [_only(True, output_grad, self.inputs[0]), _only(False, output_grad, self.inputs[1])]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        chosen = super().resolve(input_shapes, shape, training)
        return chosen if chosen.dtype == self.dtype else cast_op(chosen, self.dtype)


def branch(training: Op, inference: Op) -> Op:
    """A node that is the first in training and the second in inference."""
    return training if training is inference else BranchOp(training, inference)


class EnterBranchOp(IdentityOp):
    """A value as it is read by nodes that count in only one mode.

    In the other mode it takes no gradient from them, so that they are not run at all.
    """

    training: bool

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [_only(self.training, output_grad, self.inputs[0])]


class OverwriteOp(IdentityOp):
    """The first input's values, whose gradient goes to the second: a write that autograd missed."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, output_grad]


class RefuseGradientOp(IdentityOp):
    """Its input. Asking for a gradient through it fails with `problem`."""

    problem: str

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        raise self.error(UnsupportedError, self.problem)


class RefuseTrainingOp(IdentityOp):
    """The result of a module that could be traced only in inference."""

    problem: str

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if training:
            raise self.error(UnsupportedError, self.problem)
        return self.inputs[0]
