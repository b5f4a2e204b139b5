"""The nodes that an optimizer builds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType
from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import Draw, DrawnOp
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate
from hetu_bn.kernels.optimizers import UpdateRule


class LearningRateOp(DrawnOp):
    optimizer: Any

    def draw(self, run: Draw) -> Array:
        return np.array([self.optimizer.get_learning_rate()])


class UpdateOp(Builtin):
    """Updates `count` parameters of one type and device.

    Inputs: each parameter followed by its slots, a step counter if the rule has one, the
    gradients, the learning rate. Outputs: new values for all that come before the gradients.
    """

    rule: UpdateRule
    count: int
    implies_training = True

    @property
    def gradient_inputs(self) -> range:
        return range(len(self.writes), len(self.writes) + self.count)

    def per_parameter(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """From the inputs or the outputs, each parameter with its slots."""
        width = (len(self.writes) - self.rule.counts_steps) // self.count
        return [values[i * width : (i + 1) * width] for i in range(self.count)]

    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(self.inputs[i].dtype for i in self.writes)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        for nodes, i in zip(self.per_parameter(self.inputs), self.gradient_inputs, strict=True):
            if input_shapes[i] != nodes[0].static_shape:
                raise ShapeError(
                    f"the gradient of {nodes[0].name} must have shape {nodes[0].static_shape}, "
                    f"got {input_shapes[i]}"
                )
        return tuple(input_shapes[i] for i in self.writes)

    def operands(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """For each parameter: its state, its gradient, the rate, and the step counter if any."""
        shared = [inputs[-1], *[inputs[len(self.writes) - 1]] * self.rule.counts_steps]
        pairs = zip(self.per_parameter(inputs), self.gradient_inputs, strict=True)
        return [[*state, inputs[index], *shared] for state, index in pairs]

    def new_state(self, operands: Sequence[ir.Expr]) -> list[ir.Expr]:
        counts = self.rule.counts_steps
        *state, grad, rate = operands[:-1] if counts else operands
        return self.rule.update(state, grad, rate, operands[-1] if counts else None)

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        for targets, arrays in zip(self.per_parameter(outputs), self.operands(inputs), strict=True):
            new = self.new_state([ir.load(i, array.dtype.name) for i, array in enumerate(arrays)])
            for target, value in zip(targets, evaluate(new, arrays), strict=True):
                target[...] = value
        if self.rule.counts_steps:
            outputs[-1][...] = inputs[len(outputs) - 1] + 1


class OptimizerOp(Builtin):
    """What `minimize` returns. It has no value; fetching it runs the updates among its inputs."""

    optimizer: Any
    implies_training = True

    def output_dtypes(self) -> tuple[DType, ...]:
        return ()

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ()
