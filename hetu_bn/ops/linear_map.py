"""Ops that are linear in their first input, and are spelled in simpler ops once sizes are known."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.dtypes import DType
from hetu_bn.graph.autodiff import backpropagate
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape


class LinearMapOp(Builtin):
    """A subclass defines `infer_shape` and `resolve`, and so has derivatives of any order."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        adjoint = AdjointOp(
            output_grad,
            *self.inputs,
            kind=type(self),
            settings=self.attributes,
            shape_inputs=(1, *(position + 1 for position in self.shape_inputs)),
        )
        return [adjoint, *[None] * (len(self.inputs) - 1)]


class AdjointOp(Builtin):
    """The gradient of a `LinearMapOp`. Inputs: the gradient of its output, then its own inputs."""

    kind: type[LinearMapOp]
    settings: Mapping[str, Any]

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[1].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        forward = self.kind(output_grad, *self.inputs[2:], **self.settings)
        return [forward, *[None] * (len(self.inputs) - 1)]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        grad, *inputs = self.inputs
        forward = self.kind(*inputs, **self.settings)
        spelled = forward.resolve(input_shapes[1:], input_shapes[0], training)
        (result,) = backpropagate([spelled], [grad], inputs[:1], set(inputs).__contains__)
        assert result is not None
        return result
