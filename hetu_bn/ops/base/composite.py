"""Ops that are written in simpler ops once the shapes of their inputs are known."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hetu_bn.core.dtypes import DType
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import zeroslike_op


class CompositeOp(Builtin):
    """A subclass defines `infer_shape` and `resolve`, and so has derivatives of any order."""

    # Whether it is linear in its first input and has no gradient for the others, as a slice is.
    # The backward pass then needs the shape of that input, and not its values.
    is_linear: ClassVar[bool] = False

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype if self.element_type is None else self.element_type,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        unread = (0, *self.shape_inputs) if self.is_linear else self.shape_inputs
        forward: dict[str, Any] = {"kind": type(self), "settings": self.attributes}
        forward.update(name=self.name, shape_inputs=tuple(position + 1 for position in unread))
        return [
            None
            if i and self.is_linear
            else CompositeGradientOp(output_grad, *self.inputs, position=i, **forward)
            for i in range(len(self.inputs))
        ]


class CompositeGradientOp(CompositeOp):
    """The gradient for one input of a `CompositeOp`. Inputs: its output's gradient, then its own.

    It repeats the forward pass, whose steps the planner then finds twice and runs once.
    """

    kind: type[CompositeOp]
    settings: Mapping[str, Any]
    position: int

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[1 + self.position].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1 + self.position]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        if not self.kind.is_linear:
            return super().gradient(output_grad)
        forward = self.kind(output_grad, *self.inputs[2:], **self.settings)
        return [forward, *[None] * (len(self.inputs) - 1)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        def forward(inputs: list[Op]) -> list[Op]:
            op = self.kind(*inputs, name=self.name, **self.settings)
            return [op.resolve(input_shapes[1:], input_shapes[0], training)]

        grad, *inputs = self.inputs
        wanted = [i == self.position for i in range(len(inputs))]
        found = pull_back_through(forward, inputs, [grad], wanted)[self.position]
        return zeroslike_op(inputs[self.position]) if found is None else found
