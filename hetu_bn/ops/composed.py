"""Ops that are written in simpler ops once the shapes of their inputs are known."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.dtypes import DType
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape
from hetu_bn.ops.basic import zeroslike_op


class ComposedOp(Builtin):
    """A subclass defines `infer_shape` and `resolve`, and so has derivatives of any order."""

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        assert grads[0] is not None
        forward: dict[str, Any] = {"kind": type(self), "settings": self.attributes}
        forward["shape_inputs"] = tuple(position + 1 for position in self.shape_inputs)
        return [
            ComposedGradientOp(grads[0], *self.inputs, position=i, name=self.name, **forward)
            if want
            else None
            for i, want in enumerate(wanted)
        ]


class ComposedGradientOp(ComposedOp):
    """The gradient for one input of a `ComposedOp`. Inputs: its output's gradient, then its own.

    It repeats the forward pass, whose steps the planner then finds twice and runs once.
    """

    kind: type[ComposedOp]
    settings: Mapping[str, Any]
    position: int

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[1 + self.position].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1 + self.position]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        def forward(inputs: list[Op]) -> list[Op]:
            op = self.kind(*inputs, name=self.name, **self.settings)
            return [op.resolve(input_shapes[1:], input_shapes[0], training)]

        grad, *inputs = self.inputs
        wanted = [i == self.position for i in range(len(inputs))]
        found = pull_back_through(forward, inputs, [grad], wanted)[self.position]
        return zeroslike_op(inputs[self.position]) if found is None else found
