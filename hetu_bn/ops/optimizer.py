"""The nodes that an optimizer builds, and its update rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType, widened
from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import Draw, DrawnOp

SLOTS = {
    "sgd": (),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adagrad": ("accumulator",),
    "adam": ("m", "v"),
    "amsgrad": ("m", "v", "max_v"),
}


@dataclass(frozen=True)
class Rule:
    kind: str  # a key of SLOTS
    l2reg: float = 0.0
    beta1: float = 0.0  # also the momentum
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0

    @property
    def counts_steps(self) -> bool:
        return self.kind in ("adam", "amsgrad")

    def apply(self, p: Any, g: Any, slots: Sequence[Any], lr: Any, step: Any) -> list[Any]:
        """The new parameter, then the new slots. `step` counts from 1."""
        if self.l2reg:
            g = g + self.l2reg * p
        if self.kind == "sgd":
            return [p - lr * g]
        if self.kind == "momentum":
            v = self.beta1 * slots[0] - lr * g
            return [p + v, v]
        if self.kind == "nesterov":
            v = self.beta1 * (slots[0] - lr * g)
            return [p + (v - lr * g), v]
        if self.kind == "adagrad":
            squares = slots[0] + g * g
            return [p - lr * g / (np.sqrt(squares) + self.eps), squares]
        m = self.beta1 * slots[0] + (1 - self.beta1) * g
        v = self.beta2 * slots[1] + (1 - self.beta2) * g * g
        moments = [m, v, *(np.maximum(highest, v) for highest in slots[2:])]
        spread = np.sqrt(moments[-1] / (1 - self.beta2**step)) + self.eps
        return [p - lr * (m / (1 - self.beta1**step) / spread + self.weight_decay * p), *moments]


class LearningRateOp(DrawnOp):
    optimizer: Any

    def draw(self, run: Draw) -> Array:
        return np.array([self.optimizer.get_learning_rate()])


class UpdateOp(Builtin):
    """Updates `count` parameters of one type and device.

    Inputs: each parameter followed by its slots, a step counter if the rule has one, the
    gradients, the learning rate. Outputs: new values for all that come before the gradients.
    """

    rule: Rule
    count: int
    implies_training = True

    @property
    def gradient_inputs(self) -> range:
        return range(len(self.writes), len(self.writes) + self.count)

    def per_parameter(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """From the inputs or the outputs, each parameter with its slots."""
        width = 1 + len(SLOTS[self.rule.kind])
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

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        step = None
        if self.rule.counts_steps:
            outputs[-1][...] = inputs[len(outputs) - 1] + 1
            step = outputs[-1][0]
        lr = inputs[-1][0].astype(widened(inputs[0].dtype))
        groups = self.per_parameter(outputs), self.per_parameter(inputs), self.gradient_inputs
        for targets, (parameter, *slots), i in zip(*groups, strict=True):
            values = self.rule.apply(parameter, inputs[i], slots, lr, step)
            for target, value in zip(targets, values, strict=True):
                target[...] = value


class OptimizerOp(Builtin):
    """What `minimize` returns. It has no value; fetching it runs the updates among its inputs."""

    optimizer: Any
    implies_training = True

    def output_dtypes(self) -> tuple[DType, ...]:
        return ()

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ()
