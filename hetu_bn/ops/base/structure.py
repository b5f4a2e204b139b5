"""Ops that cost no kernel: they only pass values on, pick them or gather them."""

from collections.abc import Sequence

from hetu_bn.core.dtypes import DType
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op


class NoValueOp(Builtin):
    """A node that has no output."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return ()

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ()


class SameShapeOp(Builtin):
    """The output has the shape of the first input."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[0]


class IdentityOp(SameShapeOp):
    """Its input. It costs no kernel and no copy."""

    is_passive = True

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.inputs[0]


class SelectOp(Builtin):
    """One output of a node that has several. It costs no kernel and no copy.

    A subclass sets `output_index`. A second input gives the shape to hand the output back in.
    """

    shape_inputs = (1,)
    is_passive = True
    # Whether this is the gradient of the second input, built by hand and not by `gradients`.
    is_gradient = False

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtypes[self.output_index],)

    def static_input_shapes(self) -> list[Shape] | None:
        shapes, source = super().static_input_shapes(), self.inputs[0].static_shapes
        if shapes is None or source is None:
            return None
        return [source[self.output_index], *shapes[1:]]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[-1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad, None][: len(self.inputs)]


class SecondOutputOp(SelectOp):
    """Output 1 of its input."""

    output_index = 1


class ThirdOutputOp(SelectOp):
    """Output 2 of its input."""

    output_index = 2


class BundleOp(Builtin):
    """Its inputs as its outputs, with no kernel: what an op with several outputs can resolve to."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(node.dtype for node in self.inputs)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return tuple(input_shapes)
